"""Decides, before anything large is downloaded, at what precision the models fit, and their caches' sizes."""

import logging
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest

import torch

from antiphon.kernels.ops import Backend
from antiphon.kernels.packing import bytes_a_weight
from antiphon.kernels.weights import BLOCK, EXPERT_GROUP, GROUP
from antiphon.loader import hardware, ranks
from antiphon.loader.footprint import Footprint
from antiphon.protocol.config import EngineConfig, Precision
from antiphon.protocol.errors import LoadError

logger = logging.getLogger(__name__)

_WORKING_BYTES = 400 * 2**20  # Activations, media and a voice
CPU_CACHE_BYTES = 512 * 2**20  # A laptop has other uses for its memory.
GPU_CHUNK_ROWS = 4096
_SHORTEST_CONTEXT = 512
_USED_SHARE = 0.8  # Of what is spare. The rest is for the rows of cached media, and the allocator's holes.


@dataclass(frozen=True)
class Size:
    context: int
    cache_tokens: int
    may_narrow: bool = True  # Or else the part keeps int8 beside one that was published in int4.
    speakers_bytes: int = 0


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB"


class _TooLarge(LoadError):
    """Fewer bits might fit."""


def weight_bytes(footprint: Footprint, backend: Backend, published_group: int | None = None) -> float:
    wide = bytes_a_weight(8, GROUP) if backend.quantized else backend.dtype.itemsize
    total = footprint.multiplied_parameters * wide + footprint.embedding_parameters * 2
    if backend.quantized and backend.bits == 4:
        experts = footprint.expert_parameters
        for count, group in ((footprint.int4_parameters - experts, BLOCK), (experts, EXPERT_GROUP)):
            total -= count * (wide - bytes_a_weight(4, published_group or group))
    return total + footprint.unquantised_parameters * backend.dtype.itemsize


def _all_weight_bytes(
    footprints: Sequence[Footprint], backend: Backend, groups: Sequence[int | None]
) -> float:
    return sum(weight_bytes(each, backend, group) for each, group in zip_longest(footprints, groups))


def peak_bytes(footprint: Footprint, backend: Backend, tokens: int) -> int:
    """Beside weights and cache, in a context of so many tokens. The GPU benchmarks count it."""
    values = footprint.media_values * min(1, tokens / footprint.media_tokens if footprint.media_tokens else 1)
    if backend.device.type == "cpu":
        return int(values * backend.dtype.itemsize)
    for decoder in footprint.decoders[:1]:
        experts = getattr(decoder, "num_experts_per_tok", 0) if footprint.expert_parameters else 0
        routed = experts and experts * (3 * decoder.moe_intermediate_size + decoder.hidden_size)
        widest = max(3 * decoder.intermediate_size, routed) + 8 * decoder.hidden_size
        values += min(tokens, GPU_CHUNK_ROWS) * widest
    return int(values * backend.dtype.itemsize) + footprint.working_bytes


def _own_memory(config: EngineConfig, device: torch.device) -> int:
    """This worker's share of an idle device, beside the other replicas of its stage."""
    placement, total = config.placement, min(map(hardware.total_memory, ranks.devices(config, device)))
    on_cpu = min(placement.sharers, config.num_replicas.get(placement.stages[0], 1))
    return total // (placement.colocated if device.type == "cuda" else on_cpu)


def _candidates(config: EngineConfig, came_as_int4: bool, has_others: bool) -> list[Precision]:
    if config.pins.precision:
        return [config.pins.precision]
    allowed = hardware.precisions(config, came_as_int4)
    is_mixed = config.quantization == "auto" and allowed == ["int4"] and has_others
    return [Precision("int4", spares_others=True)] * is_mixed + [*map(Precision, allowed)]


def choose(
    name: str, footprints: Sequence[Footprint], config: EngineConfig, threads: int,
    published_groups: Sequence[int | None],
) -> tuple[Backend, list[Size]]:  # fmt: skip
    """The best precision that the device has room for. A checkpoint that was published in int4 has a group.

    What happens to be free decides whether the model starts, and never its precision.
    """
    may_stay = [
        not group and bool(each.multiplied_parameters)
        for each, group in zip(footprints, published_groups, strict=True)
    ]
    candidates, note = _candidates(config, any(published_groups), any(may_stay)), ""
    while True:
        precision = candidates.pop(0)
        narrow = [not (stays and precision.spares_others) for stays in may_stay]
        backend = hardware.choose_backend(replace(config, quantization=precision.quantization), threads)
        parts = [
            each if may_narrow else replace(each, int4_parameters=0, expert_parameters=0)
            for each, may_narrow in zip(ranks.shares(footprints, config, backend.device), narrow, strict=True)
        ]
        named = _named(backend) + ("" if all(narrow) else " and int8")
        fit = partial(plan, name, parts, config, backend, published_groups=published_groups, precision=named)
        try:
            if candidates:
                fit(_own_memory(config, backend.device), state="is its share")
            break
        except _TooLarge as error:
            note = f", since {error}"
    free = min(map(hardware.free_memory, ranks.devices(config, backend.device)))
    try:
        sizes = fit(
            min(free, _own_memory(config, backend.device)) if config.placement.colocated > 1 else free
        )
    except _TooLarge as error:  # Not as that class, which the API's process could not receive without torch
        advice = f" Free some, or give --quantization {candidates[0].quantization}." if candidates else ""
        if config.pins.precision and config.quantization == "auto":
            advice = " The server began in that precision, and keeps to it; --quantization chooses another."
        raise LoadError(f"{error}{advice}") from None
    gigabytes = _gigabytes(_all_weight_bytes(parts, backend, published_groups))
    if any(each.multiplied_parameters for each in footprints):  # Or else transformers holds them.
        logger.log(
            logging.WARNING if note else logging.INFO, "Weights take %s in %s%s", gigabytes, named, note
        )
    return backend, [replace(size, may_narrow=each) for size, each in zip(sizes, narrow, strict=True)]


def precision_of(backend: Backend, sizes: Sequence[Size]) -> Precision:
    if not backend.quantized:
        return Precision("none")
    return Precision("int4" if backend.bits == 4 else "int8", not all(size.may_narrow for size in sizes))


def _named(backend: Backend) -> str:
    return f"int{backend.bits}" if backend.quantized else str(backend.dtype).removeprefix("torch.")


def plan(
    name: str, footprints: Sequence[Footprint], config: EngineConfig, backend: Backend, free: int,
    published_groups: Sequence[int | None] = (), precision: str = "", state: str = "is free",
) -> list[Size]:  # fmt: skip
    where = "." if backend.device.type == "cpu" else " on the GPU; --device cpu may have more."
    if config.gpu_memory_utilization and backend.device.type == "cuda":
        allowed = int(config.gpu_memory_utilization * torch.cuda.mem_get_info(backend.device)[1])
        if allowed < free:
            free, where = allowed, " within --gpu-memory-utilization."

    def cache_bytes(footprint: Footprint, tokens: int) -> int:
        return tokens * footprint.cache_values_per_token * backend.cache_dtype.itemsize

    fixed = _WORKING_BYTES + _all_weight_bytes(footprints, backend, published_groups)
    fixed += sum(cache_bytes(each, each.fixed_cache_tokens) for each in footprints)
    flexible = [each for each in footprints if each.cache_values_per_token and not each.fixed_cache_tokens]
    least = sum(
        cache_bytes(each, min(each.positions, config.max_model_len or _SHORTEST_CONTEXT)) for each in flexible
    )

    def peak(cache: float) -> int:
        """A larger cache allows a longer context, and that a larger picture."""
        shares = [(each, cache // max(len(flexible) * cache_bytes(each, 1), 1)) for each in footprints]
        return sum(peak_bytes(each, backend, config.max_model_len or int(tokens)) for each, tokens in shares)

    smallest, speaker = config.kv_cache_memory_bytes or least, sum(each.speaker_bytes for each in footprints)
    # A CPU can swap, so there the largest input does not keep a model from starting.
    needed = fixed + smallest + (speaker if backend.device.type == "cpu" else peak(smallest))
    if needed > free:
        raise _TooLarge(
            f"{name} does not fit: it needs {_gigabytes(needed)} of memory in {precision or _named(backend)} "
            f"({_gigabytes(smallest)} of that for its cache), and {_gigabytes(free)} {state}{where}"
        )

    def usable(cache: float) -> float:
        return _USED_SHARE * (free - fixed - peak(cache)) / config.placement.sharers

    def excess(cache: int) -> int:
        """Speakers have what they would use, up to as much as the cache."""
        return cache + min(cache, speaker * config.max_num_seqs) - int(usable(cache))

    largest = bisect(range(int(free)), 0, key=excess) - 1
    room = (config.kv_cache_memory_bytes or max(least, largest)) / max(len(flexible), 1)

    def size(footprint: Footprint) -> Size:
        if footprint.fixed_cache_tokens:
            return Size(footprint.positions, footprint.fixed_cache_tokens)
        if not footprint.cache_values_per_token:  # A voice, or a vocoder on a worker of its own
            return Size(footprint.positions, 0)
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

    sizes = [size(footprint) for footprint in footprints]
    cached = sum(cache_bytes(each, size(each).cache_tokens) for each in flexible)
    left = max(0, int(usable(cached) - cached))
    return [replace(own, speakers_bytes=left) for own in sizes] if speaker else sizes
