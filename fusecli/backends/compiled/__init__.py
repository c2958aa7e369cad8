"""Kernels for the CPU, generated as LLVM IR and compiled in memory on first use."""
