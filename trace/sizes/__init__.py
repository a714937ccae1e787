"""Graphs that take any size and stand alone: how they are captured, written as nodes, and run."""
