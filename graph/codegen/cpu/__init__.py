"""Hand-written kernels: gemm, convolution, pooling and attention."""
