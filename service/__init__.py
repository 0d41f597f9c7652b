"""The routes, the pages and the command line. Internal; the public surface is what those offer."""
