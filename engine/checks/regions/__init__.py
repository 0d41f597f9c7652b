"""Judging a trace that lacks tensors, or comes from a runtime that compiles.

Each tensor that is there is recomputed from the nearest ones before it that are there too. The nodes between are a
region, and its tolerance is measured as for two graphs (engine/pairs/agreement.py).
"""
