"""Triton kernels.

A model's sizes are compile-time constants and a step's are not, so that few variants are ever compiled.
Every tensor but the cache is contiguous, and every offset that can pass 2**31 is widened first.
"""
