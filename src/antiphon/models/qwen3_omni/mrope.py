"""The thinker's and the talker's M-RoPE."""

import copy
from typing import Any

from antiphon.nn.rotary import INTERLEAVING_KEYS


def with_mrope(config: Any) -> Any:
    """Where a text configuration is silent, these are what transformers builds the architecture with."""
    config, rope = copy.copy(config), config.rope_parameters
    layout = {} if any(rope.get(name) is not None for name in INTERLEAVING_KEYS) else {"interleaved": True}
    config.rope_parameters = {"mrope_section": [24, 20, 20]} | rope | layout
    return config
