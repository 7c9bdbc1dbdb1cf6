"""Merges a deploy file, flags and stage overrides, in that order, into flags of our own."""

import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from antiphon.compat.deploy.files import read_deploy_file, stage_number, stage_settings
from antiphon.compat.deploy.keys import (
    ALIASES,
    KNOWN,
    NEEDLESS,
    OURS,
    REFUSED,
    SERVER,
    SOURCES,
    STORED_QUANTIZATIONS,
    as_flag,
    nearest,
)
from antiphon.compat.deploy.setting import Key, Setting
from antiphon.compat.deploy.values import api_keys, checked, sampling
from antiphon.executor import gpus
from antiphon.protocol.config import MAX_STAGES
from antiphon.protocol.errors import LoadError
from antiphon.protocol.limits import Limits

logger = logging.getLogger(__name__)

_JSON_FLAGS = re.compile(r"stage_overrides|override_generation_config|.+_(kwargs|params|per_prompt)")
_STAGE_FLAG = re.compile(r"stage_(\d+)_(.+)")
_ASKS_NOTHING: tuple[Any, ...] = (None, False, "0", "", "auto", "none", "fcfs", "main", "{}", {}, [])
_SHARES = ("gpu_memory_utilization", "kv_cache_memory_bytes")  # The stages' shares add up to our one pool.
_FROM_ANY_STAGE = ("cache_backend", "step_cache", "async_chunk", "max_generated_image_size", "ray_address")
_BY_STAGE = ("devices", "num_replicas")
_STEP_CACHE = 0.1
_TYPO_LIKENESS = 0.85


def _flag(name: str) -> Key:
    return Key.of(name, as_flag(name))


def _parsed(key: Key, value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) and _JSON_FLAGS.fullmatch(key) else value
    except ValueError as error:
        raise key.fault(f"is not valid JSON: {error}") from error


def _settings(flags: dict[Key, Any]) -> Iterator[Setting]:
    given = {str(key): value for key, value in flags.items()}
    paths = [key for key in flags if key in ("deploy_config", "stage_configs_path")]
    if len(paths) > 1:
        raise LoadError("Give either --deploy-config or --stage-configs-path.")
    for key in paths:
        platform = gpus.platform(str(given.get("device", "auto")))
        yield from read_deploy_file(Path(str(flags[key])).expanduser(), key, platform)
    yield from (Setting(None, key, value) for key, value in flags.items() if key in KNOWN - {*SOURCES})
    overrides = list(_flag("stage_overrides").entries(given.get("stage_overrides")).items())
    for key, value in flags.items():
        if match := _STAGE_FLAG.fullmatch(key):
            overrides.append((Key.of(match[1], key.where), {match[2]: value}))
    for stage, entries in overrides:
        yield from stage_settings(stage_number(stage, stage), stage.entries(entries))


def _is_by_stage(name: str, value: Any) -> bool:
    return name in _BY_STAGE and isinstance(value, Mapping)


class _Stages:
    def __init__(self, is_server: bool) -> None:
        self._is_server = is_server
        self.values: list[dict[str, Any]] = [{} for _ in range(MAX_STAGES)]
        self.sampling: defaultdict[int, dict[str, Any]] = defaultdict(dict)
        self.needless: defaultdict[str, dict[str, None]] = defaultdict(dict)  # Names, by their reason

    def add(self, stage: int | None, key: Key, value: Any) -> None:
        name = ALIASES.get(key, str(key))
        if name in NEEDLESS:
            if value is not False:
                self.needless[NEEDLESS[name]][name] = None
        elif name in SERVER and not self._is_server:
            self.needless["they are for `antiphon serve`"][name] = None
        elif name == "api_key":
            self.values[0][name] = api_keys(key, value)
        elif name == "revision" and value in _ASKS_NOTHING:
            self.values[0][name] = "main"
        elif name in REFUSED:
            if name == "stage_id" or value not in _ASKS_NOTHING:
                raise key.fault(f"is not supported: {REFUSED[name]}")
        elif name == "quantization" and value in STORED_QUANTIZATIONS:
            self.needless["a checkpoint says how it was quantised"][name] = None
            self.add(stage, key, "auto")
        elif name in SOURCES:
            raise key.fault("can only be a flag; `base_config` builds on another file")
        elif stage is None and (name == "default_sampling_params" or _is_by_stage(name, value)):
            for each, given in key.entries(value).items():
                self.add(stage_number(each, each), key, given)
        elif name in ("default_sampling_params", "override_generation_config"):
            self.sampling[stage or 0] |= sampling(stage or 0, key, value)
        else:
            own = self.values[0 if name in _FROM_ANY_STAGE or name in SERVER else stage or 0]
            for values in self.values if stage is None else [own]:
                values.pop(name, None)
            if value is not None and (value := checked(Key.of(name, key.where), value)) is not None:
                own[name] = value

    def joined(self) -> dict[str, Any]:
        flags, talker, *_ = self.values
        self._gather_placement()
        if "max_num_seqs" in talker:
            flags["talker_max_num_seqs"] = talker.pop("max_num_seqs")
        for later in self.values[1:]:
            for name, value in later.items():
                if name in _SHARES and name in flags:
                    flags[name] += value
                elif flags.get(name) != value and not (name in _SHARES and "stage_shares" in flags):
                    self.needless["stages after the first follow it, or size themselves"][name] = None
        if "gpu_memory_utilization" in flags:
            flags["gpu_memory_utilization"] = min(1.0, round(flags["gpu_memory_utilization"], 6))
        for stage in range(2, MAX_STAGES):
            if self.sampling.pop(stage, None):
                self.needless["a vocoder samples nothing"][f"stage {stage}'s default_sampling_params"] = None
        if self.sampling:
            flags["default_sampling_params"] = dict(self.sampling)
        return flags

    def _gather_placement(self) -> None:
        flags, stages = self.values[0], list(enumerate(self.values))
        placed = {name: {at: own.pop(name) for at, own in stages if name in own} for name in _BY_STAGE}
        if placed["devices"] and ":" in flags.get("device", ""):
            self.needless["--device names the one to use"]["devices"] = None
            placed["devices"] = {}
        if any(placed.values()):
            shares = {at: {name: own[name] for name in _SHARES if name in own} for at, own in stages}
            placed["stage_shares"] = {at: x for at, x in shares.items() if x}
        flags |= {name: value for name, value in placed.items() if value}
        # vLLM-Omni chooses these for each stage, and here the whole server is on Ray or is not.
        backends = {own.pop("distributed_executor_backend", None) for own in self.values}
        if "ray" in backends or (flags.get("ray_address") and backends == {None}):
            flags["distributed_executor_backend"] = "ray"

    def translate(self, flags: dict[str, Any]) -> None:
        if flags.pop("cache_backend", "none") != "none" and "step_cache" not in flags:
            flags["step_cache"] = _STEP_CACHE
            logger.warning("cache_backend is taken as --step-cache %s, Antiphon's own method.", _STEP_CACHE)
        for theirs, ours in ("max_sessions", "max_conversations"), ("idle_ttl_s", "max_idle_seconds"):
            if (value := flags.pop(theirs, None)) and flags.get("session_mode") == "duplex":
                flags.setdefault(ours, math.ceil(value))
            elif value:
                self.needless["session_mode is not duplex"][theirs] = None
        if (parts := sum(flags.get("limit_mm_per_prompt", {}).values())) > Limits.max_media_parts:
            flags.setdefault("max_media_parts", parts)


def resolve(given: Mapping[str, Any], is_server: bool = False) -> dict[str, Any]:
    """Our own flags, by name. What has no effect is noted in the log, once.

    vLLM-Omni's scripts pass on all their own arguments, so of strange names only a near miss is refused.
    Their `mode` names their task, and is no miss of `model`.
    """
    flags = {_flag(name): _parsed(_flag(name), value) for name, value in given.items() if value is not None}
    stages = _Stages(is_server)
    for key in flags:
        if key not in KNOWN and not _STAGE_FLAG.fullmatch(key):
            if key != "mode" and (meant := nearest(key, [*OURS, *SOURCES], _TYPO_LIKENESS)):
                raise LoadError(f"`{key}` is not a known flag; the nearest is `{meant}`.")
            stages.needless["they are not flags, and are left to your script"][key] = None
    settings = list(_settings(flags))
    revision = next((each.value for each in reversed(settings) if each.key == "revision"), None)
    for stage, key, value in settings:
        if key != "tokenizer_revision" or value != revision:  # The tokenizer is always the model's.
            stages.add(stage, key, value)
        if key == "tokenizer_revision" and value == "main" and revision not in _ASKS_NOTHING:
            raise key.fault(f"is not supported: {REFUSED[key]}")
    ours = stages.joined()
    stages.translate(ours)
    for reason, names in stages.needless.items():
        logger.warning("Not needed here: %s (%s).", ", ".join(names), reason)
    if ours.get("enable_prefix_caching") is False and "enable_prefix_caching" not in flags:
        logger.warning("The prefix cache is off. With --enable-prefix-caching, later turns begin sooner.")
    return ours
