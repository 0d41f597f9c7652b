"""CNTK: the readers of both file formats, the operators and the converter. Importing it registers the operators."""

from nodewise.engine.ops import register_operators

register_operators(f"{__name__}.ops")
