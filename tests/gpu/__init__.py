"""Everything that needs a GPU. Run `python -m tests.gpu`, or rehearse it with `--device cpu`."""
