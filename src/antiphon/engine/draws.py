"""Chooses the tokens of a whole batch where its logits are, so that only the choices come back."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from antiphon.engine.batcher import run_together
from antiphon.engine.sampler import Logits, Sampler, choose_on_device, likeliest, log_softmax, penalised
from antiphon.kernels.transfer import upload

Scores = Logits | Tensor  # One row of logits: flat on the host, or (1, vocabulary) on a device
_MOST_ROWS = 32  # Sorting takes ten times the memory of the logits.


class Sampled(NamedTuple):
    token: int
    logprob: float | None = None  # Before any temperature, penalty or mask
    alternatives: tuple[tuple[int, float], ...] = ()  # The likeliest first


@dataclass(eq=False)
class _Launch:
    """Each row holds a token, then perhaps its logprob, alternatives and theirs. Any id fits in a float32."""

    table: Tensor

    @cached_property
    def rows(self) -> list[list[float]]:
        return self.table.tolist()  # The one wait for the device


class TokenDraw:
    """A token on its way. All that are asked for in one turn of the event loop are launched together."""

    def __init__(
        self,
        sampler: Sampler | None,
        scores: Scores,
        mask: NDArray[np.bool_] | None = None,
        alternatives: int | None = None,
        token: int = -1,
    ) -> None:
        """With no sampler, `token` is only scored. With no count of `alternatives`, it is not scored."""
        self.sampler, self.mask, self.alternatives, self.token = sampler, mask, alternatives, token
        self._outcome: Sampled | tuple[_Launch, int] | Exception | None = None
        if isinstance(scores, Tensor):
            loop = asyncio.get_running_loop()
            if loop not in _asked:
                loop.call_soon(_launch_all, loop)
            _asked.setdefault(loop, []).append((self, scores))
        else:
            self._outcome = self._on_host(scores)

    async def choice(self) -> Sampled:
        """Call it once, and as late as can be, since it waits for the device."""
        while self._outcome is None:
            await asyncio.sleep(0)
        if isinstance(self._outcome, Exception):
            raise self._outcome
        if isinstance(self._outcome, Sampled):
            return self._outcome
        launch, row = self._outcome
        token, *rest = launch.rows[row]
        if self.sampler:
            self.sampler.accept(int(token))
        if self.alternatives is None:
            return Sampled(int(token))
        others = sorted(zip(map(int, rest[1::2]), rest[2::2], strict=True), key=lambda x: (-x[1], x[0]))
        return Sampled(int(token), rest[0], tuple(others[: self.alternatives]))

    def _on_host(self, logits: Logits) -> Sampled:
        """Row by row, since each then stays in the processor's cache, and needs no full sort."""
        token = self.token
        if self.sampler:
            token = self.sampler.sample(
                logits if self.mask is None else np.where(self.mask, logits, np.float32(-np.inf))
            )
        if self.alternatives is None:
            return Sampled(token)
        logprobs = log_softmax(logits)
        others = tuple((other, float(logprobs[other])) for other in likeliest(logits, self.alternatives))
        return Sampled(token, float(logprobs[token]), others)


_Asked = tuple[TokenDraw, Tensor]
_asked: dict[asyncio.AbstractEventLoop, list[_Asked]] = {}


def _launch_all(loop: asyncio.AbstractEventLoop) -> None:
    alike: defaultdict[object, list[_Asked]] = defaultdict(list)
    for draw, scores in _asked.pop(loop):
        alike[scores.device, scores.shape, draw.sampler is None].append((draw, scores))
    for asked in alike.values():
        for start in range(0, len(asked), _MOST_ROWS):
            run_together(asked[start : start + _MOST_ROWS], _launch, _fail)


def _launch(asked: list[_Asked]) -> None:
    draws = [draw for draw, _ in asked]
    logits = torch.cat([scores for _, scores in asked]) if asked[1:] else asked[0][1]
    launch = _Launch(_scored(logits, _tokens(logits, draws), draws))
    for row, draw in enumerate(draws):
        draw._outcome = launch, row


def _fail(asked: _Asked, error: Exception) -> None:
    asked[0]._outcome = error


def _tokens(logits: Tensor, draws: Sequence[TokenDraw]) -> Tensor:
    samplers, vocabulary = [draw.sampler for draw in draws if draw.sampler], logits.shape[1]
    if not samplers:
        return upload(np.array([draw.token for draw in draws]), logits.device)
    if masks := {row: draw.mask for row, draw in enumerate(draws) if draw.mask is not None}:
        rows, barred = upload(np.array([*masks]), logits.device), ~np.stack([*masks.values()])
        masked = logits.index_select(0, rows).masked_fill_(upload(barred, logits.device), -torch.inf)
        logits = logits.index_copy(0, rows, masked)
    logits = _edited(logits, samplers)
    if all(sampler.is_greedy for sampler in samplers):
        return logits.argmax(dim=1)
    plans = np.concatenate([sampler.plan(vocabulary) for sampler in samplers])
    return choose_on_device(logits, upload(plans, logits.device))


def _edited(logits: Tensor, samplers: Sequence[Sampler]) -> Tensor:
    """Only the places that change are uploaded."""
    flat = None
    for kind, edits in enumerate(zip(*(sampler.edits() for sampler in samplers), strict=True)):
        if not (given := [(row, edit) for row, edit in enumerate(edits) if edit]):
            continue
        flat = logits.flatten().clone() if flat is None else flat
        places = np.concatenate([row * logits.shape[1] + edit.tokens for row, edit in given])
        index = upload(places, logits.device)
        values = upload(np.concatenate([edit.values for _, edit in given]), logits.device)
        before = flat.index_select(0, index)
        flat.index_copy_(0, index, penalised(before, values) if kind == 1 else before + values)
    return logits if flat is None else flat.view_as(logits)


def _scored(logits: Tensor, tokens: Tensor, draws: Sequence[TokenDraw]) -> Tensor:
    tokens = tokens[:, None]
    if not (counts := [draw.alternatives for draw in draws if draw.alternatives is not None]):
        return tokens
    logprobs = logits.log_softmax(dim=1)
    best, others = logprobs.topk(min(max(counts), logits.shape[1]))
    pairs = torch.stack([others.float(), best], dim=2).flatten(1)
    return torch.cat([tokens.float(), logprobs.gather(1, tokens), pairs], dim=1)
