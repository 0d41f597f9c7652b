"""Holding a run to tensors that were recorded elsewhere."""
