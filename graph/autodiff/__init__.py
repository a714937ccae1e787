"""Gradients of a replayed call."""
