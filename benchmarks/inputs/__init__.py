"""Texts, recordings and reference cases."""
