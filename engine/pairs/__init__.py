"""Pairs: an original graph, and one derived from it by an exporter, an optimiser or a quantiser.

Matched tensors cut both graphs into regions. Each region of the original is recomputed from the derived model's values
at its inputs, which is the local check again with a region for a node.
"""
