"""Holding recorded gradients to the model's directional derivatives. See docs/gradients.md."""
