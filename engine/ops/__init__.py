"""Operators, written from their specifications against an array module: NumPy or CuPy.

Importing this package registers them all. docs/architecture.md says how to add one.
"""

from engine.ops import cntk, onnx

__all__ = ["cntk", "onnx"]
