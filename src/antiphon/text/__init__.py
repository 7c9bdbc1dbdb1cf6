"""Tokenising, detokenising, stop strings and speakable text."""
