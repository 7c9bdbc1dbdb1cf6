"""The list of settings, one for each stage, that vLLM-Omni's scripts read, change and pass back."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from antiphon.protocol.config import EngineConfig
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.info import ModelInfo, Task
from antiphon.protocol.sampling import SamplingParams

_GUIDANCE = ("cfg_text_scale", "true_cfg_scale", "guidance_scale")  # Scripts set them all; the first counts.


@dataclass
class OmniDiffusionSamplingParams:
    """For the stage that draws. `extra_args` takes any other field of docs/draw.md."""

    height: int | None = None
    width: int | None = None
    num_inference_steps: int | None = None
    num_outputs_per_prompt: int | None = None
    guidance_scale: float | None = None
    true_cfg_scale: float | None = None
    seed: int | None = None
    generator: Any = None  # A `torch.Generator`, of which only the seed is used
    extra_args: dict[str, Any] = field(default_factory=dict)
    # Other models' settings, to which vLLM-Omni's scripts always give values
    guidance_scale_2: float | None = field(default=None, compare=False)
    layers: int | None = field(default=None, compare=False)
    resolution: int | None = field(default=None, compare=False)

    def given(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.compare}
        if generator := values.pop("generator"):
            values["seed"] = generator.initial_seed()
        extra = values.pop("extra_args") or {}
        values = {name: value for name, value in (*extra.items(), *values.items()) if value is not None}
        for outranked in [name for name in _GUIDANCE if name in values][1:]:
            del values[outranked]
        return values


Stage = SamplingParams | OmniDiffusionSamplingParams
Sampling = Stage | Sequence[Stage] | None


def as_stages(sampling: Sampling) -> Sequence[Stage]:
    stages: Sequence[Any] = sampling if isinstance(sampling, list | tuple) else [sampling] if sampling else []
    if not all(isinstance(stage, Stage) for stage in stages):
        raise InvalidRequest("Sampling must be given as `SamplingParams`.", "sampling_params_list")
    return stages


def default_stages(config: EngineConfig, info: ModelInfo) -> list[Stage]:
    kinds: list[type[Stage]] = [SamplingParams]
    if info.does(Task.DRAW):
        kinds = [*([] if config.pipeline == "bagel_single_stage" else kinds), OmniDiffusionSamplingParams]
    elif info.voices and not info.reads_aloud:
        kinds *= 3  # Thinker, talker and vocoder
    stages = []
    for index, kind in enumerate(kinds):
        # The first `max_tokens` stays open, so that it can shrink to the room that a prompt leaves.
        # So does `guidance_scale`, which would outrank a prompt's own under another name.
        names = {each.name for each in fields(kind)} - {"guidance_scale", "max_tokens" if index == 0 else ""}
        defaults = config.default_sampling_params.get(index, {})
        stages.append(kind(**{name: value for name, value in defaults.items() if name in names}))
    return stages
