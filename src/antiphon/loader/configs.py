"""A config.json with transformers' defaults filled in."""

import json
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from antiphon.cache import remembered

_NESTED = "__config__"


def full_config(settings: dict[str, Any]) -> Any:
    """transformers' object, or None if only the checkpoint's own code, which is never run, knows its kind."""
    from transformers import CONFIG_MAPPING, AutoConfig

    if settings.get("model_type") not in CONFIG_MAPPING:
        return None
    return AutoConfig.for_model(**json.loads(json.dumps(settings)))  # It changes what it is given.


def _attributes(config: Any) -> dict[str, Any] | str:
    if not hasattr(config, "attribute_map"):
        return str(config)  # A dtype
    names = {"model_type", *vars(config), *config.attribute_map} | {
        name for name in dir(type(config)) if isinstance(getattr(type(config), name), property)
    }
    public = (name for name in names if not name.startswith("_") and hasattr(config, name))
    return {_NESTED: {name: getattr(config, name) for name in public}}


def plain_config(settings: dict[str, Any]) -> Any:
    """The same attributes, and no methods. Remembered, since importing the class takes three seconds."""
    stored = remembered(
        "configs",
        [version("transformers"), Path(__file__), json.dumps(settings)],
        lambda: json.dumps(full_config(settings), default=_attributes).encode(),
    )
    return json.loads(
        stored, object_hook=lambda each: SimpleNamespace(**each[_NESTED]) if _NESTED in each else each
    )
