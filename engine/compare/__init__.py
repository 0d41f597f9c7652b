"""Holding one tensor to another."""
