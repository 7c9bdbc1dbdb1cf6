"""The CPU backends, which run the kernels of `llvm`."""
