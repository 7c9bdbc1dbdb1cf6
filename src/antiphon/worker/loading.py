"""From a configuration to a model that is ready to serve."""

import logging
import warnings
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from tqdm import tqdm

from antiphon.engine.engine import Engine
from antiphon.engine.trace import Trace
from antiphon.executor.host import Model, Share
from antiphon.executor.pins import ANNOUNCE
from antiphon.executor.stages import Stages
from antiphon.kernels.cpu.backend import CpuBackend
from antiphon.kernels.ops import Backend
from antiphon.loader import hardware, repository, sizing
from antiphon.loader.dummy import RandomTensors
from antiphon.loader.hub import Source, explaining, read_json, weight_files
from antiphon.loader.materials import Footprint, Materials
from antiphon.models.registry import PARTS, ROLES, Found, find
from antiphon.nn.checkpoint import Checkpoint, Files, Tensors
from antiphon.nn.prequantised import int4_group
from antiphon.pipelines.cascade.pipeline import Cascade
from antiphon.pipelines.cascade.tts import SPEAKING, Speaking
from antiphon.protocol.config import EngineConfig, Pins
from antiphon.protocol.errors import LoadError
from antiphon.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

DEFAULT_NAME = "antiphon"
DEFAULT_PARTS = {
    "asr_model": "openai/whisper-base",
    "vision_model": "HuggingFaceTB/SmolVLM-500M-Instruct",
    "tts_voice": "en_US-ljspeech-medium",
}
# A model this small wanders at OpenAI's temperature of 1, and a loop should not talk for 8,000 tokens.
_DEFAULT_SAMPLING, _DEFAULT_MAX_TOKENS = {"temperature": 0.2}, 1024
_CHUNK_ROWS = {"cpu": 256, "cuda": sizing.GPU_CHUNK_ROWS}


def _choose_part(config: EngineConfig, role: str) -> str | None:
    name = getattr(config, role) or (None if config.model else DEFAULT_PARTS.get(role))
    return None if name == "none" else name


def _find_parts(config: EngineConfig) -> dict[str, Found]:
    asked = [(name, [role]) for role in PARTS if (name := _choose_part(config, role))]
    parts: dict[str, Found] = {}
    for name, roles in asked + ([(config.model, list(ROLES))] if config.model else []):
        found = find(name, roles, config)
        if found.role in parts:
            raise LoadError(f"{name} already fills the place of --{found.role.replace('_', '-')}.")
        parts[found.role] = found
    return parts


def _load_tokenizer(source: Source, folder: Path) -> Tokenizer:
    with explaining(f"The tokenizer in {folder} could not be loaded"):
        try:
            # For a kind that it does not know, transformers frets about the keys of config.json.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                return Tokenizer(folder, lambda: source.config, "" if source.is_local else source.name)
        except Exception as error:
            for pattern in ("*token*.json", "vocab.json", "chat_template.json"):
                for path in folder.glob(pattern):
                    read_json(path)  # Names the damaged file, which transformers does not.
            forms = ("tokenizer.json",), ("vocab.json", "merges.txt"), ("*.model",)
            if not any(all(any(folder.glob(name)) for name in form) for form in forms):
                raise LoadError(
                    f"{folder} has no tokenizer.json, nor both vocab.json and merges.txt."
                ) from error
            raise


def _later_stages(found: Found, flags: EngineConfig) -> dict[int, Callable[[Materials], Any]]:
    """Those that this worker runs."""
    every = found.family.stages(found.config, flags) if hasattr(found.family, "stages") else {}
    return {number: load for number, load in every.items() if number in flags.placement.stages}


def _footprint(found: Found, flags: EngineConfig) -> Footprint:
    if not hasattr(found.family, "stages"):
        return found.family.footprint(found.config)
    return found.family.footprint(found.config, {*flags.placement.stages} & {0, *_later_stages(found, flags)})


def _choose_sizes(
    name: str, parts: Collection[Found], flags: EngineConfig, threads: int
) -> tuple[Backend, list[sizing.Size]]:
    """A stage is called once the answer has begun, which is too late to refuse a long prompt."""
    groups = [int4_group(found.source.name, found.source.quantization) for found in parts]
    choose = partial(sizing.choose, name, [_footprint(found, flags) for found in parts])
    for found in parts:
        for number in {*flags.placement.called} & {*_later_stages(found, flags)}:
            if found.family.footprint(found.config, {number}).cache_values_per_token:
                longest = flags.max_model_len or _footprint(found, flags).positions
                try:
                    return choose(replace(flags, max_model_len=longest), threads, groups)
                except LoadError as error:
                    reason = f"Stage {number} needs room for a context of {longest} tokens (--max-model-len)."
                    raise LoadError(f"{reason} {error.message}") from None
    return choose(flags, threads, groups)


def _load_part(
    found: Found, size: sizing.Size, backend: Backend, engine: Engine, flags: EngineConfig, stages: Stages
) -> Any:
    source, family = found.source, found.family
    is_dummy = flags.load_format == "dummy"
    named, shapes = getattr(family, "WEIGHTS", ()), getattr(family, "shapes", None)
    folder = source.download(not is_dummy, getattr(family, "ASSETS", ()), named)
    paths = [] if is_dummy else weight_files(folder, named)
    tokenizer = _load_tokenizer(source, folder)
    total = sum(path.stat().st_size for path in paths)
    named_as = source.name if source.is_local else f"{source.name} at {folder.name:.12}"
    logger.info("Loading %s (context %d tokens, cache %d)", named_as, size.context, size.cache_tokens)
    with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        if is_dummy:
            tensors: Tensors = RandomTensors(source.config or found.config, backend, shapes)
        else:
            tensors = Files(paths, bar.update)
        checkpoint = Checkpoint(tensors, backend, size.may_narrow, flags.tensor_parallel_size > 1)
        materials = Materials(
            source.name,
            folder,
            found.config,
            tokenizer,
            checkpoint,
            engine,
            size.context,
            size.cache_tokens,
            flags,
            stages,
            size.speakers_bytes,
        )
        first = family.load(materials) if 0 in flags.placement.stages else None
        for number, load in _later_stages(found, flags).items():
            stages.reach(number, partial(load, materials))
        return first


def load_model(config: EngineConfig) -> tuple[Model, Engine]:
    transformers.logging.set_verbosity_error()
    config, placement, stages = hardware.placed(config), config.placement, Stages(config.placement)
    repository.begin({config.model: config.revision} if config.model else {}, config.pins.commits)
    name, sources = config.model or DEFAULT_NAME, _find_parts(config)
    voice, catalogue = _choose_part(config, "tts_voice"), None
    if "whole" in sources and (voice or len(sources) > 1):
        raise LoadError(f"{name} has its own senses and voice, and takes no other parts.")
    if not (voice or sources):
        raise LoadError("Every part is set to none, which leaves nothing to serve.")
    if 0 not in placement.stages:
        sources = {role: found for role, found in sources.items() if _later_stages(found, config)}
    threads = hardware.own_threads(config)
    if voice:
        from antiphon.models.piper import voices as piper  # GPL code stays out of a process with no voice.

        catalogue = piper.Catalogue(voice)
    backend, sizes = _choose_sizes(name, sources.values(), config, threads)
    ANNOUNCE.get()(Pins(repository.commits(), backend.device.type, sizing.precision_of(backend, sizes)))

    torch.set_num_threads(threads)
    is_frugal = backend.device.type == "cpu" and not config.kv_cache_memory_bytes
    rows = _CHUNK_ROWS[backend.device.type]
    engine = Engine(
        config.max_num_seqs,
        min(rows, config.max_num_batched_tokens or rows),
        sizing.CPU_CACHE_BYTES if is_frugal else None,
        config.talker_max_num_seqs if "whole" in sources else None,
        Trace(config.trace) if config.trace else None,
    )
    parts = {
        role: _load_part(found, size, backend, engine, config, stages)
        for (role, found), size in zip(sources.items(), sizes, strict=True)
    }
    engine.allocate()
    if parts and not config.model and not config.vision_model:
        parts["vision_model"].sampling_defaults |= _DEFAULT_SAMPLING
        parts["vision_model"].default_max_tokens = config.default_max_tokens or _DEFAULT_MAX_TOKENS
    speaking = None
    if catalogue and {0, SPEAKING} & {*placement.stages}:
        speaking = stages.reach(SPEAKING, lambda: Speaking(piper.PiperVoices(catalogue, engine, threads)))
    if isinstance(backend, CpuBackend):
        torch.set_num_threads(1)  # Its idle threads would spin against the kernels'.
    model = parts.get("whole")
    if 0 in placement.stages and not model:
        ears, reader, viewer = map(parts.get, PARTS)
        names, by_language = (catalogue.names, catalogue.by_language) if catalogue else ((), {})
        model = Cascade(name, ears, reader, viewer, names, by_language, speaking)
    if not (model or stages.own):
        logger.warning("%s has no stage %d, so the worker for it will be idle.", name, placement.stages[0])
    return model if model and not placement.devices else Share(name, model, stages), engine
