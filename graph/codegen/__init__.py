"""From a graph's regions to programs: loops, kernels, and their LLVM text."""
