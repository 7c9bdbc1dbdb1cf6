"""The arithmetic of denoising: its schedule, guidance, and the steps that may be skipped."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from antiphon.plugin import Drawing, InvalidRequest, Option

Renorm = Literal["global", "channel", "text_channel"]
OPTIONS = (
    Option("cfg_text_scale", float, 0, 100, means="guidance_scale"),
    Option("timestep_shift", float, 0.01, 100, means="flow_shift"),
    Option("cfg_img_scale", float, 0, 100),
    Option("cfg_interval", tuple[float, float]),
    Option("cfg_renorm_type", Renorm),
    Option("cfg_renorm_min", float, 0, 1),
    Option("text_temperature", float, 0, 2, "sampling", means="temperature"),
    Option("do_sample", bool, group="sampling"),
)


@dataclass(frozen=True)
class Flow:
    """What steers it, with the authors' defaults for a new picture."""

    num_inference_steps: int = 50
    timestep_shift: float = 3.0
    cfg_text_scale: float = 4.0
    cfg_img_scale: float = 1.0
    cfg_interval: tuple[float, float] = (0.4, 1.0)
    cfg_renorm_type: Renorm = "global"
    cfg_renorm_min: float = 0.0
    step_cache: float = 0.0

    def __post_init__(self) -> None:
        if self.num_inference_steps < 2:
            raise InvalidRequest(
                "`num_inference_steps` must be between 2 and 200, not 1.", "num_inference_steps"
            )
        if not self.cfg_interval[0] <= self.cfg_interval[1]:
            raise InvalidRequest("`cfg_interval` must be two numbers, the lower first.", "cfg_interval")

    def overridden(self, drawing: Drawing, options: Mapping[str, Any]) -> "Flow":
        renamed = {"cfg_text_scale": drawing.guidance_scale, "timestep_shift": drawing.flow_shift}
        given: dict[str, Any] = vars(drawing) | renamed | dict(options)
        return replace(self, **{name: given[name] for name in vars(self) if given.get(name) is not None})

    def times(self) -> list[float]:
        """From 1, which is noise, to 0. There is one update fewer than there are times."""
        even = torch.linspace(1, 0, self.num_inference_steps)
        return (self.timestep_shift * even / (1 + (self.timestep_shift - 1) * even)).tolist()

    def is_guided(self, time: float) -> bool:
        low, high = torch.tensor(self.cfg_interval, dtype=torch.float32).tolist()  # As the times are
        return self.cfg_text_scale > 1 and low < time <= high

    def guide(self, velocity: Tensor, without_text: Tensor, without_picture: Tensor) -> Tensor:
        def renormalised(guided: Tensor) -> Tensor:
            axis = None if self.cfg_renorm_type == "global" else -1
            ratio = velocity.norm(dim=axis, keepdim=True) / (guided.norm(dim=axis, keepdim=True) + 1e-8)
            return guided * ratio.clamp(self.cfg_renorm_min, 1)

        def mixed(guided: Tensor) -> Tensor:
            return (
                torch.lerp(without_picture, guided, self.cfg_img_scale) if self.cfg_img_scale > 1 else guided
            )

        guided = torch.lerp(without_text, velocity, self.cfg_text_scale)
        if self.cfg_renorm_type == "text_channel":
            return mixed(renormalised(guided))
        return renormalised(mixed(guided))


NEW_PICTURE = Flow()
EDIT = Flow(cfg_img_scale=2.0, cfg_interval=(0.0, 1.0), cfg_renorm_type="text_channel")
UNDER_OMNI = Flow(cfg_img_scale=1.5)


class StepCache:
    """Extends the line through the last two computed velocities, for as long as it moves little."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._last: tuple[float, Tensor] | None = None
        self._slope: tuple[Tensor, float] | None = None  # And its size, relative to the velocity's

    def guess(self, time: float) -> Tensor | None:
        if not self._last or not self._slope or not self._is_comparable(time):
            return None
        (then, velocity), (slope, rate) = self._last, self._slope
        return velocity + slope * (time - then) if rate * (then - time) < self._flow.step_cache else None

    def note(self, time: float, velocity: Tensor) -> None:
        self._slope = None
        if self._flow.step_cache and self._last and self._is_comparable(time):
            slope = (velocity - self._last[1]) / (time - self._last[0])
            self._slope = slope, float(slope.abs().sum() / velocity.abs().sum())
        self._last = time, velocity

    def _is_comparable(self, time: float) -> bool:
        """The velocity jumps where guidance begins or ends."""
        return bool(self._last and self._flow.is_guided(self._last[0]) == self._flow.is_guided(time))
