"""Speech from random weights: ours at each precision, and transformers' on the same card."""

import asyncio
import json
import statistics
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from antiphon.kernels.packing import bytes_a_weight
from antiphon.kernels.weights import BLOCK, EXPERT_GROUP, GROUP
from antiphon.models.hub import Source
from antiphon.nn import llama
from antiphon.types.config import EngineConfig, Quantization
from antiphon.types.parts import OUTPUT_RATE, Message
from antiphon.types.requests import ChatRequest
from antiphon.types.sampling import SamplingParams
from benchmarks.gpu.driver import Reply, ask, running
from benchmarks.omni_peer import QUESTION, peer_seconds, random_model, samples_for
from benchmarks.report import print_table, progress

_LETTERS = "abcdefghij"  # One for each of ten answers, so that they do not all choose the same experts
_CROWD, _LONGEST_GAP = 64, 0.1
_SMALL_CARD = 24 * 2**30


def _lengths(seconds: float) -> tuple[int, int]:
    """Tokens and frames, at an ordinary pace."""
    return round(4 * seconds), round(12.5 * seconds)


def theirs(folder: Path, device: str, seconds: float) -> float:
    model = random_model(json.loads((folder / "config.json").read_bytes()), device)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    peer_seconds(model, tokenizer, *_lengths(1))
    return peer_seconds(model, tokenizer, *_lengths(seconds))


def _bandwidth(device: str) -> float:
    """Bytes read a second."""
    memory = torch.ones(2**22 if device == "cpu" else 2**28, device=device)
    for count in (3, 100):
        start = time.perf_counter()
        torch.stack([memory.sum() for _ in range(count)]).sum().item()
    return count * memory.nbytes / (time.perf_counter() - start)


def _bytes_a_token(folder: Path, precision: Quantization) -> float:
    """The thinker's weights that one token reads. Its short cache is left out."""
    config = Source(str(folder)).config.thinker_config.text_config
    experts, head = llama.expert_parameters(config), config.vocab_size * config.hidden_size
    chosen = experts * config.num_experts_per_tok / config.num_experts
    dense = llama.layer_parameters(config) - experts
    if precision == "int4":
        narrow = dense * bytes_a_weight(4, BLOCK) + chosen * bytes_a_weight(4, EXPERT_GROUP)
        return narrow + head * bytes_a_weight(8, GROUP)
    return (dense + chosen + head) * (2 if precision == "none" else bytes_a_weight(8, GROUP))


def _longest_gap(reply: Reply) -> float:
    """For a player that starts with the first sound."""
    clock, gaps = reply.arrivals[0], []
    for arrival, sound in zip(reply.arrivals, reply.sounds, strict=True):
        gaps.append(arrival - clock)
        clock = max(clock, arrival) + len(sound) / OUTPUT_RATE
    return max(gaps)


async def _ours(config: EngineConfig, seconds: float, rounds: int) -> dict[str, float]:
    folder, (tokens, frames) = Path(str(config.model)), _lengths(seconds)
    tokenizer, bandwidth = AutoTokenizer.from_pretrained(folder), _bandwidth(config.device)

    def request(letter: str, tokens: int, voice: str | None = None) -> ChatRequest:
        bias = {tokenizer.convert_tokens_to_ids(letter): 100}  # Random weights choose ids that it lacks.
        return ChatRequest(
            messages=(Message("user", (QUESTION,)),),
            voice=voice,
            sampling=SamplingParams(min_tokens=tokens, max_tokens=tokens, logit_bias=bias),
            later_stages=(SamplingParams(min_tokens=frames, max_tokens=frames),) if voice else (),
            cache_salt=uuid.uuid4().hex,
        )

    async def speak(letter: str) -> Reply:
        reply = await ask(model, request(letter, tokens, "ethan"))
        if len(reply.samples) != samples_for(frames):
            raise RuntimeError(f"We gave {len(reply.samples)} samples, not {samples_for(frames)}.")
        return reply

    async def writing_seconds(count: int) -> float:
        start = time.perf_counter()
        await ask(model, request(_LETTERS[0], count))
        return time.perf_counter() - start

    async with running(config) as model:
        alone = [await speak(_LETTERS[0]) for _ in range(rounds)]
        ten = [reply for _ in range(rounds) for reply in await asyncio.gather(*map(speak, _LETTERS))]
        steps = [
            (await writing_seconds(1 + 2 * tokens) - await writing_seconds(1)) / (2 * tokens) for _ in alone
        ]
        crowd = await asyncio.gather(*map(speak, (_LETTERS * _CROWD)[: config.max_num_seqs]))
        # What the driver counts includes CUDA's context and the graphs. torch keeps all that it has held.
        free, total = (0, 0) if config.device == "cpu" else torch.cuda.mem_get_info(config.device)
    whole = statistics.median(reply.arrivals[-1] for reply in alone)
    return {
        "first": 1000 * statistics.median(reply.arrivals[0] for reply in alone),
        "first of ten": 1000 * statistics.median(reply.arrivals[0] for reply in ten),
        "whole": whole,
        "factor": whole * OUTPUT_RATE / samples_for(frames),
        "bandwidth": _bytes_a_token(folder, config.quantization) / statistics.median(steps) / bandwidth,
        "smooth": sum(_longest_gap(reply) <= _LONGEST_GAP for reply in crowd),
        "memory": (total - free) / 2**30,
    }


def ours(folder: Path, device: str, precision: Quantization, seconds: float, rounds: int) -> dict[str, float]:
    config = EngineConfig(str(folder), device=device, quantization=precision, load_format="dummy")
    if device == "cpu":  # Only to try this script
        return asyncio.run(_ours(replace(config, max_num_seqs=2), seconds, rounds))
    config = replace(config, max_num_seqs=_CROWD)
    if precision == "int4":  # Held to a smaller card, less what CUDA's context takes
        share = (_SMALL_CARD - 2**30) / torch.cuda.mem_get_info(device)[1]
        config = replace(config, gpu_memory_utilization=min(share, 1), kv_cache_memory_bytes=7 * 2**28)
    return asyncio.run(_ours(config, seconds, rounds))


def report(folder: Path, device: str, seconds: float, rounds: int, apart: Callable[..., Any]) -> None:
    """`apart` calls a function in a process of its own."""
    progress("transformers")
    peer, results = apart(theirs, folder, device, seconds), []
    for precision in ("none", "int8", "int4"):
        progress(f"Antiphon with --quantization {precision}")
        mine = apart(ours, folder, device, precision, seconds, rounds)
        results.append(mine | {"ratio": peer / mine["whole"]})
    rows = [
        ("First audio, one request", "{first:.0f} ms", "150 ms"),
        ("First audio, ten at once", "{first of ten:.0f} ms", "400 ms"),
        ("Real-time factor, one request", "{factor:.3f}", "0.06"),
        (f"Whole request against transformers' {peer:.1f} s", "{ratio:.1f}×", "20×"),
        ("Thinker's decode, of the measured bandwidth", "{bandwidth:.0%}", "50%"),
        (f"Streams at once with no gap over {_LONGEST_GAP} s", "{smooth}", _CROWD),
        ("Memory in use", "{memory:.1f} GiB", "24 GiB in int4"),
    ]
    print_table(
        [f"{seconds:g} s of speech", "Unquantised", "int8", "int4", "Goal"],
        ([name, *map(form.format_map, results), goal] for name, form, goal in rows),
    )
