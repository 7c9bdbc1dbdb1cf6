"""Refuses the settings that would change a network's results, and that its loader does not follow.

Each loader has a table of them, with the values that it does follow. Other keys are sizes that it reads,
or have no effect in transformers either. An absent or null setting passes.
"""

from collections.abc import Container, Mapping
from typing import Any

from antiphon.protocol.errors import LoadError

Supported = Mapping[str, Container[object]]

SILU = ("silu", "swish")
EXACT_GELU = ("gelu", "gelu_python")
TANH_GELU = ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate")
PIXEL_SETTINGS: Supported = {  # Of preprocessor_config.json
    **dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), (True,)),
    "rescale_factor": (1 / 255,),
}


def unsupported(config: Any, supported: Supported) -> str | None:
    """The first setting, of an object or a mapping, that has another value. A list's items count singly."""
    for name, values in supported.items():
        given = config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)
        for value in given if isinstance(given, list) else [given]:
            if value is not None and value not in values:
                return f"{name}={value!r}"
    return None


def refuse(setting: str | None) -> None:
    if setting:
        raise LoadError(f"This checkpoint uses {setting}, which is not supported.")


def require(config: Any, supported: Supported) -> None:
    refuse(unsupported(config, supported))
