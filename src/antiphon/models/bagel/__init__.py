"""BAGEL: one decoder with two sets of weights, which describes, draws and edits."""

ROLE = "whole"
KINDS = ("bagel", "llm_config.json")
