"""Holds an answer to a schema or a grammar, by masking logits."""
