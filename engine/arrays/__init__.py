"""Where arrays live: NumPy or CuPy, blocks, and mapped files."""
