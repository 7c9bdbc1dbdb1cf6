"""Any causal language model that transformers has and our decoder lacks."""

ROLE = "text_model"
KINDS: tuple[str, ...] = ()  # It takes those that no other family runs.
