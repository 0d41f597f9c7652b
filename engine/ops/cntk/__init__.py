"""CNTK's primitive functions, by family.

A value's dynamic axes come first (batch, then time) and its static axes follow in NumPy order.
"""

from engine.ops.cntk import elementwise, layers, shaping

__all__ = ["elementwise", "layers", "shaping"]
