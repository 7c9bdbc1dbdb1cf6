"""Any causal language model that transformers has and our decoder lacks."""
