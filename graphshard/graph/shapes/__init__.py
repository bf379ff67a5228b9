"""Symbolic sizes: the shape of every value, and the elements of small tensors."""
