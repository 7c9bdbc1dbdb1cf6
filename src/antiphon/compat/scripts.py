"""Every name that vLLM-Omni's offline scripts import from `vllm_omni`, so that only their imports change."""

from argparse import ArgumentParser

from antiphon.compat.deploy.keys import OURS
from antiphon.compat.helpers import (
    apply_declared_extra_args,
    build_image_to_image_prompt,
    build_text_to_image_prompt,
    build_x_to_text_prompt,
    clone_sampling_params,
    current_omni_platform,
    extract_images_from_outputs,
    get_extra_body_params,
    get_model_class_name,
    get_x_to_text_model_family,
    should_init_extra_args_for_non_diffusion_stages,
)
from antiphon.compat.offline import engines
from antiphon.compat.offline.engines import Omni
from antiphon.compat.offline.outputs import OmniOutput as OmniRequestOutput
from antiphon.compat.offline.prompts import Prompt as OmniPromptType
from antiphon.compat.offline.stages import OmniDiffusionSamplingParams
from antiphon.models.bagel.plans import GEN_THINK_SYSTEM_PROMPT, VLM_THINK_SYSTEM_PROMPT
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


class AsyncOmni(engines.AsyncOmni):
    """As in vLLM-Omni, a request with no sampling of its own yields only what is new."""

    _default_output_kind = RequestOutputKind.DELTA


def nullify_stage_engine_defaults(parser: ArgumentParser) -> None:
    """Keeps a script's own defaults from outranking the deploy file."""
    parser.set_defaults(
        **{name: None for name in OURS if name != "model" and parser.get_default(name) is not None}
    )
