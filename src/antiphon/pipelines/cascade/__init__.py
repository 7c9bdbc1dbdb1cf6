"""Ears, a language model and a voice, served as one model."""
