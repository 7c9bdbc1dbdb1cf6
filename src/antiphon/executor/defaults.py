"""What an operator has configured, filled in wherever a request leaves it open."""

import uuid
from dataclasses import fields, replace
from typing import Any, TypeVar

from antiphon.protocol.config import EngineConfig
from antiphon.protocol.drawing import Drawing
from antiphon.protocol.errors import LimitExceeded
from antiphon.protocol.info import ModelInfo
from antiphon.protocol.requests import ChatRequest, DrawRequest, GenerationRequest
from antiphon.protocol.sampling import SamplingParams

AnyRequest = TypeVar("AnyRequest")
_SAMPLING, _DRAWING = ({field.name for field in fields(kind)} for kind in (SamplingParams, Drawing))


def _stage(config: EngineConfig, index: int, names: set[str]) -> dict[str, Any]:
    return {
        name: value for name, value in config.default_sampling_params.get(index, {}).items() if name in names
    }


def _drawing(given: Drawing, config: EngineConfig) -> Drawing:
    drawing = given.with_defaults(_stage(config, 0, _DRAWING) | _stage(config, 1, _DRAWING))
    if (most := config.max_generated_image_size) and (drawing.width or 0) * (drawing.height or 0) > most:
        message = f"The picture is over the limit of {most:,} pixels (--max-generated-image-size)."
        raise LimitExceeded(message, "size")
    return drawing


def with_configured(request: AnyRequest, config: EngineConfig, info: ModelInfo) -> AnyRequest:
    if not isinstance(request, GenerationRequest | DrawRequest):
        return request
    # The model applies `max_tokens` itself, since a default must shrink to the room that the prompt leaves.
    first, own = _stage(config, 0, _SAMPLING - {"max_tokens"}), {option.name for option in info.options}
    options = _stage(config, 0, own) | _stage(config, 1, own)
    options |= {name: value for name, value in config.mm_processor_kwargs.items() if name in own}
    changes: dict[str, Any] = {"options": options | dict(request.options)}
    if request.drawing:
        changes["drawing"] = _drawing(request.drawing, config)
        first |= _stage(config, 1, {"seed"})
        if getattr(request, "thinking_budget", None) is None:  # A plan's limit always shrinks to fit.
            first |= _stage(config, 0, {"max_tokens"})
    if not config.enable_prefix_caching:
        changes["cache_salt"] = uuid.uuid4().hex
    arguments = dict(config.default_chat_template_kwargs)
    if isinstance(request, DrawRequest):
        changes["thinks"] = arguments.get("enable_thinking") if request.thinks is None else request.thinks
    else:
        changes["is_streamed"] = request.is_streamed and config.async_chunk
        if request.voice and not info.reads_aloud:
            talking, *rest = request.later_stages or [SamplingParams()]
            changes["later_stages"] = talking.with_defaults(_stage(config, 1, _SAMPLING)), *rest
    if isinstance(request, ChatRequest):
        if request.reasoning_effort:
            arguments.pop("enable_thinking", None)
        changes["template_arguments"] = arguments | dict(request.template_arguments)
    return replace(request, sampling=request.sampling.with_defaults(first), **changes)
