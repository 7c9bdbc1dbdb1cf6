"""Piper voices."""

ROLE = "tts_model"
KINDS = ("voices.json", ".onnx")
