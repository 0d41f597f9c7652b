"""The Python API, on which the command is built. `nodewise` gives its names, and docs/python.md describes them."""
