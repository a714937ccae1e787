"""Running graphs: as generated Python, as native code, and as CUDA graphs."""
