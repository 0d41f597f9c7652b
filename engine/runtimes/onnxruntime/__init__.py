"""onnxruntime. No other package imports it."""
