"""CNTK to ONNX. Each CNTK function becomes a region of ONNX nodes, and each uid one ONNX name."""
