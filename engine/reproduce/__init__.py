"""A reproduction of each fault."""
