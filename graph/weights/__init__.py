"""Tensors derived from weights."""
