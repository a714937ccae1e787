"""Graphs that take any size and stand alone: how they are captured, and how they are run."""
