"""Holding an export to the PyTorch module that it was made from. docs/python.md gives the method."""
