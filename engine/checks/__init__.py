"""The comparisons that a pass needs."""
