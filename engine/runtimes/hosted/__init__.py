"""A runtime in a process of its own, which may be another Python with nothing but NumPy and that runtime."""
