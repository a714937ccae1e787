"""Tensors that are derived from small weights ahead of the call. Others are read in place."""
