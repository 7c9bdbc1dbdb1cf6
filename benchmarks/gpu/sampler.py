"""The sampler on the device against the sampler on the host, at a text model's vocabulary."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from antiphon.engine.draws import Sampled, Scores, TokenDraw
from antiphon.engine.sampler import Sampler
from antiphon.protocol.sampling import SamplingParams
from benchmarks.gpu.machine import seconds_of
from benchmarks.gpu.trial import Trial

_PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 2.0, "logit_bias": {7: 9.0}}
_SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "unfiltered": {"temperature": 1.0},
    "top-k and top-p": {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    "top-p": {"temperature": 1.0, "top_p": 0.95},
    "min-p and penalties": {"temperature": 0.5, "min_p": 0.05, **_PENALTIES},
}
_STEPS = 3  # So that penalties have tokens to count


def _logits(trial: Trial, rows: int) -> Tensor:
    """With the ties that a head in bfloat16 gives."""
    shape, random = (rows, trial.sized(152_064, 1000)), torch.Generator().manual_seed(0)
    return (3 * torch.randn(shape, generator=random)).bfloat16().float()


def _samplers(settings: Sequence[dict[str, Any]]) -> list[Sampler]:
    return [Sampler(SamplingParams(seed=seed, **each), range(500)) for seed, each in enumerate(settings)]


async def _step(samplers: Sequence[Sampler], rows: Sequence[Scores], **options: Any) -> list[Sampled]:
    draws = [TokenDraw(sampler, row, **options) for sampler, row in zip(samplers, rows, strict=True)]
    return [await draw.choice() for draw in draws]


async def _compare(trial: Trial, name: str, settings: Sequence[dict[str, Any]], **options: Any) -> None:
    logits, sides = _logits(trial, len(settings)), []
    for rows in list(logits.numpy()), logits.to(trial.device).split(1):
        samplers = _samplers(settings)
        sides.append([choice for _ in range(_STEPS) for choice in await _step(samplers, rows, **options)])
    alike = sum(host.token == device.token for host, device in zip(*sides, strict=True))
    trial.check(name, alike == len(sides[0]), f"{alike} of {len(sides[0])} tokens are the host's")
    if "alternatives" in options:
        host, device = (
            [[each.logprob, *dict(each.alternatives).values()] for each in side] for side in sides
        )
        trial.check(f"{name}, logprobs", np.allclose(host, device, rtol=0, atol=1e-4))


async def check(trial: Trial) -> None:
    for name, settings in _SETTINGS.items():
        await _compare(trial, name, [settings] * 16)
    mask = np.arange(_logits(trial, 1).shape[1]) % 3 == 1
    await _compare(
        trial, "all in one batch, with a mask", [*_SETTINGS.values()] * 8, mask=mask, alternatives=5
    )


def time_steps(trial: Trial) -> None:
    """From the logits on the device to the tokens on the host."""
    with asyncio.Runner() as loop:
        for name, settings in _SETTINGS.items():
            for count in (1, 32):
                step = partial(
                    _step, _samplers([settings] * count), _logits(trial, count).to(trial.device).split(1)
                )
                seconds = seconds_of(trial, lambda step=step: loop.run(step()))
                trial.figure(f"{name}, {count} at once", 1000 * seconds, "ms")
