"""From a configuration to a model that is ready to serve."""

import logging
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from tqdm import tqdm

from antiphon.engine.engine import Engine
from antiphon.engine.trace import Trace
from antiphon.executor.stages import Stages
from antiphon.kernels.cpu.backend import CpuBackend
from antiphon.kernels.ops import Backend
from antiphon.loader import hardware, repository, sizing
from antiphon.loader.dummy import RandomTensors
from antiphon.loader.family import Role
from antiphon.loader.hub import weight_files
from antiphon.loader.materials import Materials, find_tokenizer
from antiphon.models import defaults
from antiphon.models.registry import ROLES, Found, find
from antiphon.nn.checkpoint import Checkpoint, Files, Tensors
from antiphon.nn.prequantised import int4_group
from antiphon.pipelines.cascade.pipeline import Cascade
from antiphon.pipelines.cascade.tts import SPEAKING, Speaking, Tts, with_default
from antiphon.protocol.config import EngineConfig, Pins
from antiphon.protocol.errors import LoadError
from antiphon.tasks import Generate
from antiphon.worker.host import Loaded

logger = logging.getLogger(__name__)

_CHUNK_ROWS = {"cpu": 256, "cuda": sizing.GPU_CHUNK_ROWS}


def _check_is_checkpoint(name: str) -> None:
    """The URL is not repeated, since it may hold a key."""
    if "://" in name or re.fullmatch(r"(localhost|[\d.]+):\d+(/.*)?", name):
        raise LoadError(
            "A URL is no model. For that server's: antiphon serve --text-model NAME --text-model-url URL"
        )
    if re.search(r"(?i)[.-]gguf(:\w+)?$", name):
        raise LoadError(
            f"{name} is in GGUF, which another server must run. Serve it there at port 8080, and then: "
            "antiphon serve --text-model-url http://localhost:8080/v1"
        )


def _find_parts(config: EngineConfig, remote: Generate | None) -> dict[Role, Found]:
    parts: dict[Role, Found] = {}

    def add(name: str | None, *roles: Role) -> None:
        if name and name != "none":
            _check_is_checkpoint(name)
            found = find(name, roles, config)
            if found.role in parts:
                raise LoadError(f"{name} already fills the place of --{found.role.replace('_', '-')}.")
            parts[found.role] = found

    wanted = {role: getattr(config, role) for role in ROLES if role != "whole"}
    if config.text_model_url:
        wanted["text_model"] = None
    for role, name in wanted.items():
        is_needless = config.model or (role == "vision_model" and remote and remote.info.sight)
        add(name or (None if is_needless else defaults.PARTS.get(role)), role)
    add(config.model, *ROLES)
    if "whole" in parts and (config.tts_voice or len(parts) > 1):
        raise LoadError(f"{config.model} is a whole model, and takes no other parts.")
    if config.tts_voice and "tts_model" not in parts:
        add(config.tts_model or defaults.PARTS["tts_model"], "tts_model")
    later = [number for found in parts.values() for number in found.stages]
    later += [SPEAKING] * ("tts_model" in parts)
    if twice := [number for number in later if later.count(number) > 1]:
        raise LoadError(f"Stage {twice[0]} is claimed twice. In a cascade, the voice is stage {SPEAKING}.")
    if not (parts or config.text_model_url):
        raise LoadError("Every part is set to none, which leaves nothing to serve.")
    return parts


def _own_stages(found: Found, flags: EngineConfig) -> set[int]:
    """Those that this worker runs. In a cascade, the voice is a stage after the one that writes."""
    first = SPEAKING if found.voices else 0
    return {number for number in (first, *found.stages) if flags.placement.holds(number)}


def _choose_sizes(
    name: str, parts: Collection[Found], flags: EngineConfig, threads: int
) -> tuple[Backend, list[sizing.Size]]:
    """A stage is called once the answer has begun, which is too late to refuse a long prompt."""
    footprints = [found.footprint(_own_stages(found, flags)) for found in parts]
    groups = [int4_group(found.source.name, found.source.quantization) for found in parts]
    choose = partial(sizing.choose, name, footprints)
    for found, footprint in zip(parts, footprints, strict=True):
        for number in {*flags.placement.called} & found.stages.keys():
            if found.footprint({number}).cache_values_per_token:
                longest = flags.max_model_len or footprint.positions
                try:
                    return choose(replace(flags, max_model_len=longest), threads, groups)
                except LoadError as error:
                    reason = f"Stage {number} needs room for a context of {longest} tokens (--max-model-len)."
                    raise LoadError(f"{reason} {error.message}") from None
    return choose(flags, threads, groups)


def _load_part(
    found: Found, size: sizing.Size, backend: Backend, engine: Engine, flags: EngineConfig, stages: Stages
) -> Any:
    """Its first stage, unless that is a voice or is elsewhere. `stages` gets the others."""
    source, is_dummy = found.source, flags.load_format == "dummy" and found.weights is not None
    folder = source.download(not is_dummy, found.assets, found.weights)
    paths = [] if is_dummy or found.weights is None else weight_files(folder, found.weights)
    tokenizer = find_tokenizer(source, folder)
    total = sum(path.stat().st_size for path in paths)
    named_as = source.name if source.is_local else f"{source.name} at {folder.name:.12}"
    sized = f" (context {size.context} tokens, cache {size.cache_tokens})" if size.context else ""
    logger.info("Loading %s%s", named_as, sized)
    with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None if total else True) as bar:
        if is_dummy:
            tensors: Tensors = RandomTensors(source.config or found.config, backend, found.shapes)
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
        first: Any = None
        if found.voices:
            stages.reach(SPEAKING, lambda: Speaking(found.load(materials), str(flags.tts_voice)))
        elif flags.placement.holds(0):
            first = found.load(materials)
        for number, load in found.stages.items():
            stages.reach(number, partial(load, materials))
        return first


def load_model(config: EngineConfig, announce: Callable[[Pins], None] = lambda _: None) -> Loaded:
    """It announces what it has settled on before any weights are downloaded."""
    transformers.logging.set_verbosity_error()
    config, placement = defaults.with_voice_settled(hardware.on_own_device(config)), config.placement
    repository.begin({config.model: config.revision} if config.model else {}, config.pins.commits)
    remote = None
    if config.text_model_url and placement.holds(0):
        from antiphon.generation.remote.model import connect  # Only this needs an HTTP client.

        remote = connect(config)
    name, every, stages = config.model or defaults.NAME, _find_parts(config, remote), Stages(placement)
    voices = None
    if (found := every.get("tts_model")) and found.voices:
        voices = with_default(found.voices, config.tts_voice, found.source.name)
        config = replace(config, tts_voice=voices.names[0])
    own = {role: found for role, found in every.items() if _own_stages(found, config)}
    threads = hardware.own_threads(config)
    backend, sizes = _choose_sizes(name, own.values(), config, threads)
    announce(Pins(repository.commits(), backend.device.type, sizing.precision_of(backend, sizes)))

    torch.set_num_threads(threads)
    is_frugal = backend.device.type == "cpu" and not config.kv_cache_memory_bytes
    rows = _CHUNK_ROWS[backend.device.type]
    engine = Engine(
        config.max_num_seqs,
        min(rows, config.max_num_batched_tokens or rows),
        sizing.CPU_CACHE_BYTES if is_frugal else None,
        config.talker_max_num_seqs if "whole" in own else None,
        Trace(config.trace) if config.trace else None,
    )
    parts = {
        role: _load_part(found, size, backend, engine, config, stages)
        for (role, found), size in zip(own.items(), sizes, strict=True)
    }
    engine.allocate()
    if isinstance(backend, CpuBackend):
        torch.set_num_threads(1)  # Its idle threads would spin against the kernels'.
    if not placement.holds(0):
        if not stages.own:
            logger.warning(
                "%s has no stage %d, so the worker for it will be idle.", name, placement.stages[0]
            )
        return Loaded(None, engine, stages)
    if "vision_model" in parts and not (config.model or config.vision_model):
        parts["vision_model"].sampling_defaults |= defaults.SAMPLING
        parts["vision_model"].default_max_tokens = config.default_max_tokens or defaults.MAX_TOKENS
    tts = Tts(voices, stages.at(SPEAKING)) if voices else None
    asr, llm, vlm = (parts.get(role) for role in ROLES[:3])
    model = parts.get("whole") or Cascade(name, asr, remote or llm, vlm, tts)
    return Loaded(model, engine, stages)
