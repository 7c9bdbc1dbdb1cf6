"""Decides, before anything large is downloaded, whether the models fit and how large their caches are."""

from collections.abc import Sequence
from dataclasses import dataclass

from antiphon.kernels.ops import Backend
from antiphon.kernels.weights import GROUP
from antiphon.models.roles import Footprint
from antiphon.types.config import EngineConfig
from antiphon.types.errors import LoadError

_WORKING_BYTES = 400 * 2**20  # Activations, media and a voice
CPU_CACHE_BYTES = 512 * 2**20  # A laptop has other uses for its memory.
_SHORTEST_CONTEXT = 512


@dataclass(frozen=True)
class Size:
    context: int
    cache_tokens: int


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB"


def plan(
    name: str, footprints: Sequence[Footprint], config: EngineConfig, backend: Backend, free: int
) -> list[Size]:
    weight_bytes = 1 + 4 / GROUP if backend.quantized else backend.dtype.itemsize

    def cache_bytes(footprint: Footprint, tokens: int) -> int:
        return tokens * footprint.cache_values_per_token * backend.cache_dtype.itemsize

    fixed = _WORKING_BYTES + sum(
        each.multiplied_parameters * weight_bytes
        + each.embedding_parameters * 2
        + each.unquantised_parameters * backend.dtype.itemsize
        + cache_bytes(each, each.fixed_cache_tokens)
        for each in footprints
    )
    flexible = [each for each in footprints if not each.fixed_cache_tokens]
    least = sum(
        cache_bytes(each, min(each.positions, config.max_model_len or _SHORTEST_CONTEXT)) for each in flexible
    )
    needed = fixed + (config.kv_cache_memory_bytes or least)
    if needed > free:
        raise LoadError(
            f"{name} does not fit: it needs {_gigabytes(needed)} of memory "
            f"({_gigabytes(needed - fixed)} of that for its cache), and {_gigabytes(free)} is free"
            + ("." if backend.device.type == "cpu" else " on the GPU; --device cpu may have more.")
        )
    spare = free - fixed - max((each.media_values for each in footprints), default=0) * backend.dtype.itemsize
    room = (config.kv_cache_memory_bytes or max(least, 0.8 * spare)) / max(len(flexible), 1)

    def size(footprint: Footprint) -> Size:
        if footprint.fixed_cache_tokens:
            return Size(footprint.positions, footprint.fixed_cache_tokens)
        tokens = int(room // cache_bytes(footprint, 1))
        context = config.max_model_len or min(footprint.positions, tokens)
        if context > footprint.positions:
            raise LoadError(
                f"--max-model-len {context} is over the {footprint.positions} positions that the model has."
            )
        if not 0 < context <= tokens:
            raise LoadError(
                f"The cache holds {tokens} tokens: lower --max-model-len or raise --kv-cache-memory-bytes."
            )
        if not config.kv_cache_memory_bytes:
            tokens = min(tokens, context * config.max_num_seqs)
            if backend.device.type == "cpu":
                tokens = min(
                    tokens, max(context, CPU_CACHE_BYTES // len(flexible) // cache_bytes(footprint, 1))
                )
        return Size(context, tokens)

    return [size(footprint) for footprint in footprints]
