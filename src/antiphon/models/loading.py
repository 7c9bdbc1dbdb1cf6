"""From a configuration to a model that is ready to serve. The only place that knows every family."""

import logging
from types import ModuleType
from typing import Any

import torch
import transformers
from tqdm import tqdm

from antiphon.engine.engine import Engine
from antiphon.kernels.cpu.backend import CpuBackend
from antiphon.kernels.ops import Backend
from antiphon.models import hardware, sizing
from antiphon.models.cascade.pipeline import Cascade
from antiphon.models.dummy import RandomTensors
from antiphon.models.hub import Source, explaining, weight_files
from antiphon.models.llm import model as llm
from antiphon.models.qwen3_omni import model as qwen3_omni
from antiphon.models.roles import Materials
from antiphon.models.smolvlm import model as smolvlm
from antiphon.models.whisper import model as whisper
from antiphon.nn.checkpoint import Checkpoint, Files
from antiphon.runtime.host import Model
from antiphon.text.tokenizer import Tokenizer
from antiphon.types.config import EngineConfig
from antiphon.types.errors import LoadError

logger = logging.getLogger(__name__)

# Each part of a cascade is named after its flag. A whole model has senses and a voice of its own.
PARTS: dict[str, ModuleType] = {"asr_model": whisper, "text_model": llm, "vision_model": smolvlm}
FAMILIES = PARTS | {"whole": qwen3_omni}
DEFAULT_NAME = "antiphon"
DEFAULT_PARTS = {
    "asr_model": "openai/whisper-base",
    "vision_model": "HuggingFaceTB/SmolVLM-500M-Instruct",
    "tts_voice": "en_US-ljspeech-medium",
}
# A model this small wanders at OpenAI's temperature of 1, and a loop should not talk for 8,000 tokens.
_DEFAULT_SAMPLING, _DEFAULT_MAX_TOKENS = {"temperature": 0.2}, 1024
_CHUNK_ROWS = {"cpu": 256, "cuda": 4096}


def _choose_part(config: EngineConfig, role: str) -> str | None:
    name = getattr(config, role) or (None if config.model else DEFAULT_PARTS.get(role))
    return None if name == "none" else name


def _find_sources(config: EngineConfig) -> dict[str, Source]:
    names = {role: name for role in PARTS if (name := _choose_part(config, role))}
    sources = {role: Source(name, FAMILIES[role].KINDS) for role, name in names.items()}
    if config.model:
        roles = {kind: role for role, family in FAMILIES.items() for kind in family.KINDS}
        source = Source(config.model, roles)
        if sources.setdefault(roles[source.kind], source) is not source:
            raise LoadError(
                f"{config.model} already fills the place of --{roles[source.kind].replace('_', '-')}."
            )
    return sources


def _load_part(
    role: str, source: Source, size: sizing.Size, backend: Backend, engine: Engine, flags: EngineConfig
) -> Any:
    is_dummy = flags.load_format == "dummy"
    folder = source.download(weights=not is_dummy)
    paths = [] if is_dummy else weight_files(folder)
    with explaining(f"The tokenizer in {folder} could not be loaded"):
        tokenizer = Tokenizer(folder, source.config)
    total = sum(path.stat().st_size for path in paths)
    logger.info("Loading %s (context %d tokens, cache %d)", source.name, size.context, size.cache_tokens)
    with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        checkpoint = Checkpoint(
            RandomTensors(source.config, backend) if is_dummy else Files(paths, bar.update), backend
        )
        return FAMILIES[role].load(
            Materials(
                source.name,
                folder,
                source.config,
                tokenizer,
                checkpoint,
                engine,
                size.context,
                size.cache_tokens,
                flags,
            )
        )


def load_model(config: EngineConfig) -> tuple[Model, Engine]:
    transformers.logging.set_verbosity_error()
    name, sources, threads = config.model or DEFAULT_NAME, _find_sources(config), hardware.compute_threads()
    footprints = [FAMILIES[role].footprint(source.config) for role, source in sources.items()]
    voice, catalogue = _choose_part(config, "tts_voice"), None
    if "whole" in sources and (voice or len(sources) > 1):
        raise LoadError(f"{name} has its own senses and voice, and takes no other parts.")
    if voice:
        from antiphon.models.piper import voices as piper  # GPL code stays out of a process with no voice.

        catalogue = piper.Catalogue(voice)
    elif not sources:
        raise LoadError("Every part is set to none, which leaves nothing to serve.")
    backend = hardware.choose_backend(config, threads)
    sizes = sizing.plan(name, footprints, config, backend, hardware.free_memory(backend.device))

    torch.set_num_threads(threads)
    is_frugal = backend.device.type == "cpu" and not config.kv_cache_memory_bytes
    engine = Engine(
        config.max_num_seqs, _CHUNK_ROWS[backend.device.type], sizing.CPU_CACHE_BYTES if is_frugal else None
    )
    parts = {
        role: _load_part(role, source, size, backend, engine, config)
        for (role, source), size in zip(sources.items(), sizes, strict=True)
    }
    engine.allocate()
    if not config.model and not config.vision_model:
        parts["vision_model"].sampling_defaults |= _DEFAULT_SAMPLING
        parts["vision_model"].default_max_tokens = _DEFAULT_MAX_TOKENS
    if catalogue:
        logger.info("Loading the voice %s", voice)
    voices = piper.PiperVoices(catalogue, engine, threads) if catalogue else None
    if isinstance(backend, CpuBackend):
        torch.set_num_threads(1)  # Its idle threads would spin against the kernels'.
    if "whole" in parts:
        return parts["whole"], engine
    cascade = Cascade(
        name, parts.get("asr_model"), parts.get("text_model"), parts.get("vision_model"), voices
    )
    return cascade, engine
