"""Every name that vLLM-Omni's offline scripts import from `vllm_omni`, so that only their imports change.

There, helpers look up each model's prompt format. Here prompts are `messages`, which the model itself
templates, so the arguments that name a model are unused.
"""

from argparse import ArgumentParser
from collections.abc import Collection, Iterable, Mapping
from copy import deepcopy
from dataclasses import fields
from types import SimpleNamespace
from typing import Any

from PIL import Image

from antiphon.compat.deploy.keys import OURS
from antiphon.compat.offline import engines
from antiphon.compat.offline.engines import Omni
from antiphon.compat.offline.outputs import OmniOutput as OmniRequestOutput
from antiphon.compat.offline.prompts import Prompt as OmniPromptType
from antiphon.compat.offline.stages import OmniDiffusionSamplingParams
from antiphon.models.bagel.plans import GEN_THINK_SYSTEM_PROMPT, VLM_THINK_SYSTEM_PROMPT
from antiphon.protocol.drawing import Drawing
from antiphon.protocol.info import Task
from antiphon.protocol.sampling import RequestOutputKind, SamplingParams

__all__ = [
    "GEN_THINK_SYSTEM_PROMPT",
    "VLM_THINK_SYSTEM_PROMPT",
    "AsyncOmni",
    "Omni",
    "OmniDiffusionSamplingParams",
    "OmniPromptType",
    "OmniRequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "apply_declared_extra_args",
    "build_image_to_image_prompt",
    "build_text_to_image_prompt",
    "build_x_to_text_prompt",
    "clone_sampling_params",
    "current_omni_platform",
    "extract_images_from_outputs",
    "get_extra_body_params",
    "get_model_class_name",
    "get_x_to_text_model_family",
    "nullify_stage_engine_defaults",
    "should_init_extra_args_for_non_diffusion_stages",
]

_COMMON = frozenset([*(each.name for each in fields(Drawing)), "think", "max_think_tokens"])
_FIELDS: dict[str | None, frozenset[str]] = {}  # By model: scripts ask for its name, and then for these.

clone_sampling_params = deepcopy
current_omni_platform = SimpleNamespace(
    device_type="cpu",  # For a generator, of which only the seed is used
    pre_register_and_update=lambda parser=None: None,  # No platform has flags of its own here.
)


class AsyncOmni(engines.AsyncOmni):
    """As in vLLM-Omni, a request with no sampling of its own yields only what is new."""

    _default_output_kind = RequestOutputKind.DELTA


def nullify_stage_engine_defaults(parser: ArgumentParser) -> None:
    """Keeps a script's own defaults from outranking the deploy file."""
    parser.set_defaults(
        **{name: None for name in OURS if name != "model" and parser.get_default(name) is not None}
    )


def _prompt(text: str, modality: str, **others: Any) -> dict[str, Any]:
    given = {name: value for name, value in others.items() if value is not None}
    return {"messages": [{"role": "user", "content": text}], "modalities": [modality], **given}


def build_text_to_image_prompt(
    model_class_name: str | None,
    prompt: Mapping[str, Any],
    height: int | None = None,
    width: int | None = None,
) -> dict[str, Any]:
    unwanted = prompt.get("negative_prompt")
    return _prompt(prompt["prompt"], "image", negative_prompt=unwanted, height=height, width=width)


def build_image_to_image_prompt(
    model_class_name: str | None,
    prompt: str,
    negative_prompt: str | None,
    input_image: Image.Image | list[Image.Image],
    height: int | None = None,
    width: int | None = None,
) -> dict[str, Any]:
    drawing = _prompt(prompt, "image", negative_prompt=negative_prompt, height=height, width=width)
    return drawing | {"multi_modal_data": {"img2img": input_image}}


def build_x_to_text_prompt(
    model_family: str, model: str, prompt: str, has_image: bool
) -> tuple[dict[str, Any], None]:
    """With no stop tokens beyond the model's own."""
    return _prompt(prompt, "text"), None


def get_x_to_text_model_family(model: str) -> str:
    """Scripts use any other answer to choose a deploy file of vLLM-Omni's."""
    return "generic"


def get_model_class_name(omni: Omni | engines.AsyncOmni) -> str | None:
    """None for a model that does not draw."""
    if not (info := omni._service.info).does(Task.DRAW):
        return None
    _FIELDS[info.name] = _COMMON | {option.name for option in info.options}
    return info.name


def get_extra_body_params(model_class_name: str | None) -> frozenset[str]:
    return _FIELDS.get(model_class_name, frozenset())


def should_init_extra_args_for_non_diffusion_stages(model_class_name: str | None) -> bool:
    """The settings of the stage that draws reach its plan too."""
    return False


def apply_declared_extra_args(
    sampling_params: OmniDiffusionSamplingParams,
    declared_params: Collection[str],
    user_kwargs: Mapping[str, Any],
) -> None:
    """Scripts offer every model's settings, and this keeps those that this one has."""
    for name, value in user_kwargs.items():
        if name in declared_params and value is not None:
            sampling_params.extra_args = dict(sampling_params.extra_args or (), **{name: value})


def extract_images_from_outputs(
    outputs: OmniRequestOutput | Iterable[OmniRequestOutput],
) -> list[Image.Image]:
    """Those of the first output that has any."""
    outputs = [outputs] if isinstance(outputs, OmniRequestOutput) else outputs
    return next((list(output.images) for output in outputs if output.images), [])
