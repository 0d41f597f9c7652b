"""Holding a model to the CNTK or ONNX original that it was exported, optimised or quantised from."""
