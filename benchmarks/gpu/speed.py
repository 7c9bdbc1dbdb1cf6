"""Speech from random weights in bfloat16: ours, and transformers' on the same card."""

import asyncio
import json
import statistics
import uuid
from pathlib import Path

from transformers import AutoTokenizer

from antiphon.types.config import EngineConfig
from antiphon.types.parts import OUTPUT_RATE, Message
from antiphon.types.requests import ChatRequest
from antiphon.types.sampling import SamplingParams
from benchmarks.gpu.driver import Reply, ask, running
from benchmarks.omni_peer import QUESTION, peer_seconds, random_model, samples_for

_LETTERS = "abcdefghij"  # One for each of ten answers, so that they do not all choose the same experts


def _lengths(seconds: float) -> tuple[int, int]:
    """Tokens and frames, at an ordinary pace."""
    return round(4 * seconds), round(12.5 * seconds)


def theirs(folder: Path, device: str, seconds: float) -> float:
    model = random_model(json.loads((folder / "config.json").read_bytes()), device)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    peer_seconds(model, tokenizer, *_lengths(1))
    return peer_seconds(model, tokenizer, *_lengths(seconds))


async def _ours(folder: Path, device: str, seconds: float, rounds: int) -> dict[str, float]:
    tokenizer, (tokens, frames) = AutoTokenizer.from_pretrained(folder), _lengths(seconds)

    async def speak(letter: str) -> Reply:
        bias = {tokenizer.convert_tokens_to_ids(letter): 100}  # Random weights choose ids that it lacks.
        request = ChatRequest(
            messages=(Message("user", (QUESTION,)),),
            voice="ethan",
            sampling=SamplingParams(min_tokens=tokens, max_tokens=tokens, logit_bias=bias),
            later_stages=(SamplingParams(min_tokens=frames, max_tokens=frames),),
            cache_salt=uuid.uuid4().hex,
        )
        reply = await ask(model, request)
        if len(reply.samples) != samples_for(frames):
            raise RuntimeError(f"We gave {len(reply.samples)} samples, not {samples_for(frames)}.")
        return reply

    async with running(
        EngineConfig(str(folder), dtype="bfloat16", device=device, load_format="dummy")
    ) as model:
        alone = [await speak(_LETTERS[0]) for _ in range(rounds)]
        crowd = [reply for _ in range(rounds) for reply in await asyncio.gather(*map(speak, _LETTERS))]
    whole = statistics.median(reply.arrivals[-1] for reply in alone)
    return {
        "first": statistics.median(reply.arrivals[0] for reply in alone),
        "first of ten": statistics.median(reply.arrivals[0] for reply in crowd),
        "whole": whole,
        "factor": whole * OUTPUT_RATE / samples_for(frames),
    }


def ours(folder: Path, device: str, seconds: float, rounds: int) -> dict[str, float]:
    return asyncio.run(_ours(folder, device, seconds, rounds))
