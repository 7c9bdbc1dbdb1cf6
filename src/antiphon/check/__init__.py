"""Tests the speech of any running OpenAI-compatible server."""
