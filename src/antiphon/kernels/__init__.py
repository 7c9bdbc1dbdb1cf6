"""The operations that networks are made of: CPU kernels, Triton kernels, and their references in torch."""
