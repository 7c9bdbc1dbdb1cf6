"""Whisper: speech to text."""

ROLE = "asr_model"
KINDS = ("whisper",)
