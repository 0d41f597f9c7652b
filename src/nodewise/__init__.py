"""Verifies ONNX and CNTK models node by node, and names the node at fault."""
