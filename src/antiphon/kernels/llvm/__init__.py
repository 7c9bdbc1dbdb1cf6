"""CPU kernels, written as LLVM IR and compiled at start-up for the processor at hand."""
