"""The graph and its values, the same for every model format."""
