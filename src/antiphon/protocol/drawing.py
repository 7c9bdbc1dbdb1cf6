"""How a picture is drawn."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from antiphon.protocol.errors import InvalidRequest

Renorm = Literal["global", "channel", "text_channel"]
MAX_PICTURES = 10
_RANGES: dict[str, tuple[float, float]] = {
    "num_inference_steps": (2, 200),
    "cfg_text_scale": (0, 100),
    "cfg_img_scale": (0, 100),
    "cfg_renorm_min": (0, 1),
    "timestep_shift": (0.01, 100),
    "partial_images": (0, 10),  # Each takes megabytes until a slow client has read it.
    "step_cache": (0, 1),
}


@dataclass(frozen=True, kw_only=True)
class Drawing:
    """A field left at None takes the model's default for the task. docs/drawing.md describes them."""

    width: int | None = None
    height: int | None = None
    num_inference_steps: int | None = None
    negative_prompt: str | None = None
    cfg_text_scale: float | None = None
    cfg_img_scale: float | None = None
    cfg_interval: tuple[float, float] | None = None
    cfg_renorm_type: Renorm | None = None
    cfg_renorm_min: float | None = None
    timestep_shift: float | None = None
    partial_images: int = 0  # Previews, evenly spread over the steps
    step_cache: float | None = None  # How far the velocity may drift before it is computed again

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise InvalidRequest(f"`{name}` must be between {low} and {high}, not {value}.", name)
        if self.cfg_renorm_type not in (None, *get_args(Renorm)):
            message = f"`cfg_renorm_type` must be one of {', '.join(get_args(Renorm))}."
            raise InvalidRequest(message, "cfg_renorm_type")
        ends = self.cfg_interval
        if ends is not None and not (len(ends) == 2 and -math.inf < ends[0] <= ends[1] < math.inf):
            raise InvalidRequest("`cfg_interval` must be two numbers, the lower first.", "cfg_interval")

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Drawing":
        return replace(
            self, **{name: value for name, value in defaults.items() if getattr(self, name) is None}
        )
