"""All that exists because vLLM-Omni does it so. Its own names are those that vLLM-Omni's scripts import."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from antiphon.compat.scripts import *  # noqa: F403


def __getattr__(name: str) -> Any:
    # On demand, so that reading a command line does not import the server.
    if name in ("deploy", "flags", "offline", "scripts"):
        return import_module(f"{__name__}.{name}")
    return getattr(import_module("antiphon.compat.scripts"), name)
