"""Qwen3-Omni's speech from random weights: ours at each precision, and transformers' on the same card."""

import asyncio
import json
import statistics
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from antiphon.kernels.packing import bytes_a_weight
from antiphon.kernels.weights import BLOCK, EXPERT_GROUP, GROUP
from antiphon.loader.hub import Source
from antiphon.nn import llama
from antiphon.protocol.config import Quantization
from antiphon.protocol.parts import OUTPUT_RATE, Message, Part
from antiphon.protocol.requests import ChatRequest
from antiphon.protocol.sampling import SamplingParams
from antiphon.tasks import Model
from benchmarks.gpu.driver import Reply, ask
from benchmarks.gpu.full_size import check_sound, recording, refusing_nan, serving
from benchmarks.gpu.machine import BANDWIDTH, memory
from benchmarks.gpu.trial import Trial
from benchmarks.peers.omni import (
    QUESTION,
    copy_tokenizer,
    peer_seconds,
    random_model,
    real_settings,
    samples_for,
)

_LETTERS = "abcdefghij"  # One for each of ten answers, so that they do not all choose the same experts
_SECONDS, _CROWD, _LONGEST_GAP = 30, 64, 0.1
_SMALL_CARD = 24 * 2**30
_SHORT_CONTEXT = 1024  # On that card, room for a large picture would leave the crowd little cache.
_WHOLE = "A typed question's whole answer"


def _lengths(seconds: float) -> tuple[int, int]:
    """Tokens and frames, at an ordinary pace."""
    return round(4 * seconds), round(12.5 * seconds)


def _write_model(trial: Trial) -> dict[str, Any]:
    tiny = json.loads((trial.data / "tiny/config.json").read_bytes())
    settings = trial.sized(real_settings(trial.data, {}), tiny)
    (trial.scratch / "config.json").write_text(json.dumps(settings))
    copy_tokenizer(trial.data, trial.scratch)
    return settings


def theirs(trial: Trial) -> None:
    model = random_model(_write_model(trial), trial.device)
    tokenizer = AutoTokenizer.from_pretrained(trial.scratch)
    peer_seconds(model, tokenizer, *_lengths(0.5))
    seconds = peer_seconds(model, tokenizer, *_lengths(trial.sized(_SECONDS, 0.5)))
    trial.figure(_WHOLE, seconds, "s")
    if mine := trial.measured("qwen3-omni", _WHOLE):
        trial.figure("Ours is faster by", seconds / mine, "times", "20")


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


class _Timing:
    def __init__(self, trial: Trial, model: Model) -> None:
        self._trial, self._model = trial, model
        self._tokens, self._frames = _lengths(trial.sized(_SECONDS, 0.5))
        self._letters = AutoTokenizer.from_pretrained(trial.scratch).convert_tokens_to_ids([*_LETTERS])

    async def _ask(self, question: Part, number: int, tokens: int, frames: int = 0) -> Reply:
        bias = {self._letters[number % len(_LETTERS)]: 100}  # Random weights choose ids that it lacks.
        request = ChatRequest(
            messages=(Message("user", (question,)),),
            voice="ethan" if frames else None,
            sampling=SamplingParams(min_tokens=tokens, max_tokens=tokens, logit_bias=bias),
            later_stages=(SamplingParams(min_tokens=frames, max_tokens=frames),) if frames else (),
            cache_salt=uuid.uuid4().hex,
        )
        return await ask(self._model, request)

    async def _speak(self, kind: str, count: int) -> Sequence[Reply]:
        """So many at once. The sound of each is checked."""
        questions = [recording() if kind == "spoken" else QUESTION for _ in range(count)]
        asked = (self._ask(each, number, self._tokens, self._frames) for number, each in enumerate(questions))
        replies = await asyncio.gather(*asked)
        for samples in (reply.samples for reply in replies):
            if (finite := np.isfinite(samples).sum()) != samples_for(self._frames):
                raise RuntimeError(f"An answer had {finite} finite samples, not {samples_for(self._frames)}.")
        return replies

    def _report(self, name: str, replies: Sequence[Reply], first_goal: str, factor_goal: str) -> float:
        first, whole = (statistics.median(reply.arrivals[end] for reply in replies) for end in (0, -1))
        self._trial.figure(f"First audio, {name}", 1000 * first, "ms", first_goal)
        factor = whole * OUTPUT_RATE / samples_for(self._frames)
        self._trial.figure(f"Real-time factor, {name}", factor, goal=factor_goal)
        return whole

    async def check(self) -> None:
        with refusing_nan(self._trial, "An answer"):
            [reply] = await self._speak("spoken", 1)
        check_sound(self._trial, "An answer", reply.samples)

    async def alone(self) -> None:
        for kind in ("spoken", "typed"):
            replies = [(await self._speak(kind, 1))[0] for _ in range(self._trial.sized(3, 1))]
            whole = self._report(f"one {kind} question", replies, "150 ms", "0.06")
        self._trial.figure(_WHOLE, whole, "s")

    async def decode(self, weight_bytes: float) -> None:
        async def seconds(tokens: int) -> float:
            start = time.perf_counter()
            await self._ask(QUESTION, 0, tokens)
            return time.perf_counter() - start

        step = (await seconds(1 + 2 * self._tokens) - await seconds(1)) / (2 * self._tokens)
        self._trial.figure("The thinker's step", 1000 * step, "ms")
        share = weight_bytes / 1e9 / step / self._trial.measured("machine", BANDWIDTH)
        self._trial.figure("Its share of the bandwidth", 100 * share, "%", "50%")

    async def together(self, few: int, crowd: int) -> None:
        for kind in ("spoken", "typed"):
            self._report(f"{few} {kind} questions", await self._speak(kind, few), "400 ms", "")
        replies = await self._speak("spoken", crowd)
        self._report(f"{crowd} spoken questions", replies, "", "")
        smooth = sum(_longest_gap(reply) <= _LONGEST_GAP for reply in replies)
        self._trial.figure(f"Of those, streams with no gap over {_LONGEST_GAP} s", smooth, goal=str(_CROWD))


async def ours(trial: Trial, precision: Quantization) -> None:
    _write_model(trial)
    few, crowd = trial.sized((10, _CROWD), (2, 3))
    flags = {"model": str(trial.scratch), "quantization": precision, "max_num_seqs": crowd}
    if precision == "int4":  # Held to a smaller card, less what CUDA's context takes
        share = min((_SMALL_CARD - 2**30) / memory(trial)[1], 1)
        flags |= {"gpu_memory_utilization": share, "max_model_len": _SHORT_CONTEXT}
    async with serving(trial, **flags) as model:
        timing = _Timing(trial, model)
        await timing.check()
        await timing.alone()
        await timing.decode(_bytes_a_token(trial.scratch, precision))
        await timing.together(few, crowd)
