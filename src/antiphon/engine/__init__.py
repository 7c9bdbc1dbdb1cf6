"""Batches the work that requests ask for: paged cache, prefix cache, scheduling and sampling."""
