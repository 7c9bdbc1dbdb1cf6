"""The operations that networks are made of: quantised CPU kernels, Triton kernels, and their torch twins."""
