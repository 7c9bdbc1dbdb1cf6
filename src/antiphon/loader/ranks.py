"""What `--tensor-parallel-size` means for loading: the ranks' devices, their shares, and what is refused."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from antiphon.heap import trim
from antiphon.loader import hardware
from antiphon.loader.footprint import Footprint
from antiphon.loader.materials import Materials
from antiphon.nn import llama
from antiphon.nn.decoder import Decoder, DecoderWeights
from antiphon.nn.parallel.leader import Leader
from antiphon.nn.parallel.shard import divides, heads_of_rank
from antiphon.protocol.config import EngineConfig, Quantization
from antiphon.protocol.errors import LoadError


def _refusal(config: EngineConfig, reason: str) -> LoadError:
    return LoadError(f"--tensor-parallel-size {config.tensor_parallel_size} {reason}.")


def _followers_gpus(config: EngineConfig, device: torch.device) -> list[int]:
    size, first = config.tensor_parallel_size, device.index or 0
    if device.type == "cpu" or size == 1:
        return []
    gpus, found = list(config.placement.devices or range(first, first + size)), torch.cuda.device_count()
    if len(gpus) != size or len(set(gpus)) != size:
        raise _refusal(config, f"needs {size} different GPUs, and was given {gpus}")
    if max(gpus) >= found:
        raise _refusal(config, f"needs the GPUs {gpus}, but torch finds only {found}")
    return gpus[1:]


def devices(config: EngineConfig, device: torch.device) -> list[torch.device]:
    return [device, *(torch.device("cuda", gpu) for gpu in _followers_gpus(config, device))]


def _share(footprint: Footprint, config: EngineConfig, device: torch.device) -> Footprint:
    decoder, size = footprint.decoders[0], config.tensor_parallel_size
    if not divides(heads := llama.heads_of(decoder), size):
        usable = ", ".join(str(each) for each in range(1, heads.queries + 1) if divides(heads, each))
        raise _refusal(
            config, f"does not divide {heads.queries} heads and {heads.keys} KV heads: use one of {usable}"
        )
    here = size if device.type == "cpu" else 1  # Ranks on a CPU draw on one memory.
    held = [heads_of_rank(heads, rank, size) for rank in range(here)]
    # What takes four bits is also what is split: evenly, but for the heads.
    odd_heads = sum(each.queries + each.keys for each in held) - (heads.queries + heads.keys) * here / size
    odd_parameters = 2 * decoder.num_hidden_layers * odd_heads * heads.size * decoder.hidden_size
    layers = round(
        footprint.int4_parameters * (here / size + odd_parameters / llama.layer_parameters(decoder))
    )
    more_keys = (sum(each.keys for each in held) - heads.keys) * heads.size
    return replace(
        footprint,
        multiplied_parameters=footprint.multiplied_parameters - footprint.int4_parameters + layers,
        int4_parameters=layers,
        expert_parameters=footprint.expert_parameters * here // size,
        cache_values_per_token=footprint.cache_values_per_token + 2 * decoder.num_hidden_layers * more_keys,
    )


def shares(
    footprints: Sequence[Footprint], config: EngineConfig, device: torch.device
) -> Sequence[Footprint]:
    """What rank 0's device must hold, which is no less than any other's."""
    if config.tensor_parallel_size == 1:
        return footprints
    if sys.platform != "linux":
        raise _refusal(config, "needs Linux")
    if any(each.cache_values_per_token and not each.multiplied_parameters for each in footprints):
        raise _refusal(config, "cannot split a model that transformers runs")
    if not any(each.decoders for each in footprints):
        raise _refusal(config, "splits a language model, and none is being served")
    return [_share(each, config, device) if each.decoders else each for each in footprints]


def _trim(_: Decoder) -> None:
    trim()


def decoder_of(materials: Materials, weights: DecoderWeights) -> Decoder:
    checkpoint, flags, backend = materials.checkpoint, materials.flags, materials.checkpoint.backend
    if not checkpoint.is_split:
        return Decoder(weights, backend, materials.pages)
    precision: Quantization = ("int4" if backend.bits == 4 else "int8") if backend.quantized else "none"
    theirs = replace(flags, device=backend.device.type, quantization=precision, enforce_eager=True)
    make_backend = partial(hardware.choose_backend, theirs, torch.get_num_threads())
    gpus = _followers_gpus(flags, backend.device) or [-1] * (flags.tensor_parallel_size - 1)
    leader = Leader(weights, checkpoint, materials.pages, gpus, make_backend)
    leader.followers.alongside(_trim, trim)  # Loading leaves holes in each one's heap.
    return leader
