"""MiniCPM-o 4.5: chat with a cloned voice, and full duplex."""

ROLE = "whole"
KINDS = ("minicpmo",)
