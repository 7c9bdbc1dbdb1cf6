"""Runs a server, plays its clients, and reports."""
