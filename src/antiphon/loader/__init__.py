"""Finds a checkpoint's files, and decides how its weights fit this machine."""
