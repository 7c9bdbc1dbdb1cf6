"""Tiny checkpoints of the large models, built at test time, and what their references make of them."""
