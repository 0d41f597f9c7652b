"""ONNX operators, by family."""

from engine.ops.onnx import activations, arithmetic, creation, linear, logic, movement, norms, reductions, windows

__all__ = ["activations", "arithmetic", "creation", "linear", "logic", "movement", "norms", "reductions", "windows"]
