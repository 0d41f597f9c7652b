"""The engine's own run of a graph, in float64."""
