"""Qwen3-Omni: a thinker that writes, and a talker, code predictor and vocoder that speak."""

ROLE = "whole"
KINDS = ("qwen3_omni_moe",)
