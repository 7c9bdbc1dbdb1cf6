"""Checks a setting's value, and blames the line of the key at fault."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
)

from antiphon.compat.deploy.keys import AMOUNTS, OURS, SERVER, VALUE_ALIASES, amount
from antiphon.compat.deploy.setting import Key
from antiphon.protocol.drawing import Drawing
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.sampling import SamplingParams

_SAMPLING = {field.name: (kind, field.type) for kind in (SamplingParams, Drawing) for field in fields(kind)}
_SYNONYMS = {
    "max_new_tokens": "max_tokens",
    "cfg_text_scale": "guidance_scale",
    "true_cfg_scale": "guidance_scale",
    "timestep_shift": "flow_shift",
}
# Single models' fields, which a file is checked for before any model is known
_EXTRA_ARGS: dict[str, Any] = {
    "cfg_img_scale": Annotated[float, Field(ge=0, le=100)],
    "cfg_interval": tuple[FiniteFloat, FiniteFloat],
    "cfg_renorm_type": Literal["global", "channel", "text_channel"],
    "cfg_renorm_min": Annotated[float, Field(ge=0, le=1)],
}
_LISTS = ("served_model_name", "allowed_origins", "allowed_media_domains")
_ONLY_IN_REQUESTS = ("n", "logprobs", "partial_images")
_ONLY_FOR_TEXT = ("logit_bias", "ignore_eos", "stop")
# A dict stands for a section with just those keys.
_TYPES: dict[str, Any] = {
    **{name: PositiveInt if kind in (int, int | None) else kind for name, kind in (OURS | SERVER).items()},
    "port": int,
    "gpu_memory_utilization": Annotated[float, Field(gt=0, le=1)],
    "limit_mm_per_prompt": dict.fromkeys(("audio", "image", "video"), NonNegativeInt),
    "media_io_kwargs": {"video": {"fps": Annotated[float, Field(le=60)], "num_frames": int}},
    "mm_processor_kwargs": {
        "use_audio_in_video": bool,
        "max_slice_nums": Annotated[int, Field(ge=1, le=36)],
        "use_image_id": bool,
    },
    "cache_backend": Literal["none", "tea_cache", "cache_dit"],
    "max_sessions": PositiveInt,
    "num_replicas": Annotated[int, Field(ge=1, le=1024)],
    "idle_ttl_s": PositiveFloat,
}


def checked(key: Key, value: Any, kind: Any = None) -> Any:
    kind = kind or _TYPES[key]
    if isinstance(kind, dict):
        entries = key.entries(value)
        for name in entries:
            name.check(kind)
        return {str(name): checked(name, each, kind[name]) for name, each in entries.items()}
    if isinstance(value, Mapping) and value.keys() >= {"count"} and kind is NonNegativeInt:
        value = value["count"]  # vLLM's longer form of a limit, whose other keys only size its profiling
    if key in AMOUNTS:
        with suppress(ValueError):  # What is wrong is said below.
            return amount(str(value))
    if isinstance(value, str):
        value = VALUE_ALIASES.get(key, {}).get(value, value)
    if key in _LISTS and isinstance(value, str):
        value = [value]
    if key == "devices":
        return _devices(key, value)
    try:
        return _plain(TypeAdapter(kind).validate_python(_plain(value)))
    except ValidationError as error:
        problem = error.errors()[0]["msg"].replace("Input should", "must")
        raise key.fault(f"{problem}, not {value!r:.80}") from error


def api_keys(key: Key, value: Any) -> list[str]:
    """A key that was left blank stays, as an empty one, and stops the start. No message repeats a key."""
    keys = ["" if each is None else each for each in (value if isinstance(value, list) else [value])] or [""]
    if not all(isinstance(each, str) for each in keys):
        raise key.fault("must be text, or a list of texts: put each key in quotes")
    if any(re.fullmatch(r"\$\{.*\}|\$[A-Z_]+", each) for each in keys):
        raise key.fault("names a variable, which is not expanded: set VLLM_API_KEY")
    return keys


def _devices(key: Key, value: Any) -> tuple[int, ...] | None:
    """A stage that names only a kind of device is left unplaced: --device chooses that for them all."""
    names = value if isinstance(value, list | tuple) else str(value).replace(",", " ").split()
    if names in ([], ["auto"], ["cpu"], ["cuda"]):
        return None
    if not all(re.fullmatch(r"(cuda:)?[0-9]{1,4}", str(name)) for name in names):
        raise key.fault(f'must be numbers of devices, such as "0,1", not {value!r:.80}')
    return tuple(int(str(name).removeprefix("cuda:")) for name in names)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_plain(name): _plain(each) for name, each in value.items()}
    return str(value) if isinstance(value, Key | os.PathLike) else value


def sampling(stage: int, section: Key, given: Any) -> dict[str, Any]:
    """A stage's `default_sampling_params`."""
    values: dict[str, Any] = {}
    for key, value in section.entries(given).items():
        if key == "extra_args":
            values |= sampling(stage, key, value)
            continue
        key.check({*_SAMPLING, *_SYNONYMS, *_EXTRA_ARGS})
        if (name := _SYNONYMS.get(key, str(key))) in _EXTRA_ARGS:
            values[name] = checked(key, value, _EXTRA_ARGS[name] | None)
            continue
        kind, value_type = _SAMPLING[name]
        plain = getattr(kind(), name)
        values[name] = plain if value is None else checked(key, value, value_type)
        try:
            is_plain = kind(**{name: values[name]}) == kind()
        except InvalidRequest as error:
            raise key.fault(error.message.removeprefix(f"`{name}` ")) from error
        if not is_plain and name in (*_ONLY_IN_REQUESTS, *(_ONLY_FOR_TEXT if stage else ())):
            raise key.fault(f"cannot be a default of stage {stage}: give it at the top level of a request")
    return values
