"""Opening the user's model, whatever its format, as the ONNX model under test."""
