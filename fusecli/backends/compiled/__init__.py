"""CPU kernels that are written as LLVM IR and compiled on first use, for work that repays the 50 ms."""
