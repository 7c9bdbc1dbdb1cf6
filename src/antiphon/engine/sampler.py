"""The one sampler."""

import math
import secrets
from collections import Counter
from collections.abc import Collection, Iterable

import numpy as np
from numpy.typing import NDArray

from antiphon.types.sampling import SamplingParams

Logits = NDArray[np.float32]
_GREEDY_BELOW = 1e-5


def log_softmax(logits: Logits) -> Logits:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def likeliest(logits: Logits, count: int) -> list[int]:
    count = min(count, len(logits))
    tokens = np.argpartition(logits, -count)[-count:].tolist() if count else []
    return sorted(tokens, key=lambda token: (-logits[token], token))


def _truncate(weights: Logits, params: SamplingParams) -> Logits:
    """Zero what min-p, top-k and top-p exclude. The largest weight is 1."""
    floor = params.min_p or 0.0
    top_k = params.top_k if params.top_k and params.top_k > 0 else len(weights)
    top_p = 1.0 if params.top_p is None else params.top_p
    if top_k < len(weights) or top_p < 1:
        ranked = np.sort(weights[weights >= floor])[::-1][:top_k]
        mass = ranked.cumsum(dtype=np.float64)
        floor = ranked[np.searchsorted(mass, top_p * mass[-1])]
    return np.where(weights >= floor, weights, np.float32(0)) if floor else weights


def _draw(weights: Logits, random: np.random.Generator) -> int:
    """An exponential race among blocks of tokens, then within the winner.

    Unlike a walk along the cumulative sum, a race rarely changes with the rounding of other tokens'
    weights. Two small races need far fewer random numbers than one large one.
    """
    side = math.isqrt(len(weights)) + 1
    blocks = np.add.reduceat(weights, np.arange(0, len(weights), side))
    start = side * int(np.argmax(blocks / random.standard_exponential(len(blocks))))
    block = weights[start : start + side]
    return start + int(np.argmax(block / random.standard_exponential(len(block))))


class Sampler:
    """Chooses one sequence's tokens. Its random numbers come from (seed, choice, stage, step) alone."""

    def __init__(
        self,
        params: SamplingParams,
        prompt: Iterable[int] = (),
        end_tokens: Collection[int] = (),
        choice: int = 0,
        stage: int = 0,
    ) -> None:
        self._params = params
        self._end_tokens = list(end_tokens)
        self._identity = (secrets.randbits(64) if params.seed is None else params.seed % 2**64, choice, stage)
        self._seen = set(prompt)
        self._counts: Counter[int] = Counter()
        self._step = 0

    def sample(self, logits: Logits) -> int:
        params, logits = self._params, self._adjust(logits)
        temperature = 1.0 if params.temperature is None else params.temperature
        token = int(logits.argmax())
        if temperature >= _GREEDY_BELOW:
            weights = _truncate(np.exp((logits - logits[token]) / np.float32(temperature)), params)
            token = _draw(weights, np.random.default_rng([*self._identity, self._step]))
        self._step += 1
        self._seen.add(token)
        self._counts[token] += 1
        return token

    def _adjust(self, logits: Logits) -> Logits:
        params, logits = self._params, logits.copy()
        if params.logit_bias:
            logits[list(params.logit_bias)] += list(params.logit_bias.values())
        if self._step < params.min_tokens:
            logits[self._end_tokens] = -np.inf
        if (penalty := params.repetition_penalty) and penalty != 1:
            seen = np.fromiter(self._seen, np.int64)
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if params.frequency_penalty or params.presence_penalty:
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[np.fromiter(self._counts, np.int64)] -= (
                counts * params.frequency_penalty + params.presence_penalty
            )
        return logits
