"""Deploy files are a stored format, so the shapes that vLLM-Omni has dropped are rewritten as today's."""

import logging
from collections.abc import Iterator
from typing import Any

from antiphon.compat.deploy.setting import Key

_TALKER_WINDOW = (
    "hf_overrides",
    {"tts_config": {"attention_type": "sliding_recompute"}},
)  # From 0.28
_THINKER_ALONE = {"thinker", "Qwen3OmniMoeForConditionalGeneration"}


def _without_window(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_window(each) for each in value]
    if not isinstance(value, dict):
        return value
    if _TALKER_WINDOW in value.items():
        logging.getLogger(__name__).warning(
            "Not needed here: hf_overrides (the talker attends as its checkpoint says)."
        )
    return {key: _without_window(each) for key, each in value.items() if (key, each) != _TALKER_WINDOW}


def _parts_named(value: Any) -> set[str]:
    if isinstance(value, list):
        return {part for each in value for part in _parts_named(each)}
    entries = value if isinstance(value, dict) else {}
    own = {str(entries[key]) for key in ("model_stage", "model_arch") if key in entries}
    return own.union(*map(_parts_named, entries.values()))


def migrated(document: dict[Key, Any]) -> Iterator[tuple[Key, Any]]:
    """Its top-level entries."""
    for key, value in _without_window(document).items():
        key = Key.of("stages", key.where) if key == "stage_args" else key
        if key == "stages" and _parts_named(value) == _THINKER_ALONE:
            yield Key.of("pipeline", key.where), "qwen3_omni_moe_thinker_only"
        yield key, value
