"""CNTK's primitive functions, by family.

A value's dynamic axes come first (batch, then time) and its static axes follow in NumPy order.
"""
