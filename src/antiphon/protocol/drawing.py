"""How a picture is drawn, as far as all models agree."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from antiphon.protocol.errors import InvalidRequest

MAX_PICTURES = 10
_RANGES: dict[str, tuple[float, float]] = {
    "num_inference_steps": (1, 200),
    "guidance_scale": (0, 100),
    "flow_shift": (0.01, 100),
    "partial_images": (0, 10),  # Each takes megabytes until a slow client has read it.
    "step_cache": (0, 1),
}


@dataclass(frozen=True, kw_only=True)
class Drawing:
    """A field left at None takes the model's default."""

    width: int | None = None
    height: int | None = None
    num_inference_steps: int | None = None
    negative_prompt: str | None = None
    guidance_scale: float | None = None
    flow_shift: float | None = None
    partial_images: int = 0  # Previews, evenly spread over the steps
    step_cache: float | None = None  # How far the velocity may drift before it is computed again

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise InvalidRequest(f"`{name}` must be between {low} and {high}, not {value}.", name)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Drawing":
        return replace(
            self, **{name: value for name, value in defaults.items() if getattr(self, name) is None}
        )
