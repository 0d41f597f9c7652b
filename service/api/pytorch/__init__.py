"""The adapter for PyTorch. No other package imports torch."""
