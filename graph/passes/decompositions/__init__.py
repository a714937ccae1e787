"""Decompositions: an opaque op, written out in ops that native code covers."""
