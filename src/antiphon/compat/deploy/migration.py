"""Deploy files are a stored format, so the shapes that vLLM-Omni has dropped are read as today's."""

import logging
from collections.abc import Iterable, Iterator

from antiphon.compat.deploy.setting import Key, Setting

STAGE_LISTS = ("stages", "stage_args")
_THINKER_ALONE = {"thinker", "Qwen3OmniMoeForConditionalGeneration"}
_TALKER_WINDOW = {"tts_config": {"attention_type": "sliding_recompute"}}  # In 0.28's own file
logger = logging.getLogger(__name__)


def implied_pipeline(section: Key, stages: Iterable[Setting]) -> Iterator[Setting]:
    """Before there was a `pipeline`, a file left out the stages that it did not want."""
    if {str(value) for _, key, value in stages if key in ("model_stage", "model_arch")} == _THINKER_ALONE:
        yield Setting(None, Key.of("pipeline", section.where), "qwen3_omni_moe_thinker_only")


def without_talker_window(settings: list[Setting]) -> list[Setting]:
    kept = [each for each in settings if (each.key, each.value) != ("hf_overrides", _TALKER_WINDOW)]
    if len(kept) < len(settings):
        logger.warning("Not needed here: hf_overrides (the talker attends as its checkpoint says).")
    return kept
