"""A typed builder of LLVM text, elementary functions, and the JIT."""
