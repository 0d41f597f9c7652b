"""ONNX operators, by family."""
