"""Pure computation: files in, a report out. Internal; the public surface is the command line and the routes."""

__version__ = "0.1.0"
