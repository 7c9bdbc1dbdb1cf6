"""Antiphon serves models that see, hear, speak and draw. Its Python API is these names and `compat`."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from antiphon.protocol.errors import AntiphonError
from antiphon.protocol.sampling import SamplingParams

if TYPE_CHECKING:
    from antiphon.compat.offline.engines import AsyncOmni, Omni

__all__ = ["AntiphonError", "AsyncOmni", "Omni", "SamplingParams"]

# Once imported, onnxruntime would report to its makers. Any of our processes may import it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> Any:
    # On demand, because the server's two processes each need only part of what these import.
    if name in ("AsyncOmni", "Omni"):
        return getattr(import_module("antiphon.compat.offline.engines"), name)
    raise AttributeError(f"module 'antiphon' has no attribute {name!r}")
