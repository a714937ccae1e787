"""Which nodes a CUDA graph can hold."""
