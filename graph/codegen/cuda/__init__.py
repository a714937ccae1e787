"""Planning for CUDA graphs, which needs no GPU.

`folding`, `updates` and `scalars` rewrite nodes, `region` says which a CUDA graph can hold, and
`planning` replaces each run of those by one node.
"""
