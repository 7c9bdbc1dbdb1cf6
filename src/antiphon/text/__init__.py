"""Tokenizers, languages, and text made fit to speak."""
