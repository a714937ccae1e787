"""Replay as CUDA graphs: `segment` decides when to capture, `captured` is one CUDA graph, and
`device` talks to CUDA."""
