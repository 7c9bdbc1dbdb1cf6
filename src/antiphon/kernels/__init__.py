"""The operations that networks are made of: native int8 CPU kernels, and their torch twins."""
