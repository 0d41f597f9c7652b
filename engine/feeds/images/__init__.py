"""Pictures as a model's input. See docs/images.md."""
