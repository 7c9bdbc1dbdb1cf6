"""Plug-ins with no weights, which write letters as tones and read them back."""
