"""Qwen3-Omni: a thinker that writes, and a talker, code predictor and vocoder that speak."""
