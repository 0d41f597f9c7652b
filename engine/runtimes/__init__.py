"""What is judged: a runtime that runs a model, and the traces that it gives."""
