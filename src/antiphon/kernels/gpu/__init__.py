"""Triton kernels for unquantised weights.

A model's sizes are compile-time constants and a step's are not, so that few variants are ever compiled.
Every tensor is contiguous, and every offset that can pass 2**31 is widened before it is multiplied.
"""
