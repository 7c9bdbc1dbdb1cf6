"""The one sampler. A choice follows from its logits and a plan, on the host or on the device alike."""

import math
import secrets
from array import array
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from antiphon.protocol.sampling import SamplingParams

Logits = NDArray[np.float32]
_GREEDY_BELOW = 1e-5


class Edit(NamedTuple):
    tokens: NDArray[np.int64]  # All different
    values: Logits


def log_softmax(logits: Logits) -> Logits:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def likeliest(logits: Logits, count: int) -> list[int]:
    count = min(count, len(logits))
    tokens = np.argpartition(logits, -count)[-count:].tolist() if count else []
    return sorted(tokens, key=lambda token: (-logits[token], token))


def _truncate(weights: Logits, floor: float, top_k: int, top_p: float) -> Logits:
    """Zero what min-p, top-k and top-p exclude. The largest weight is 1."""
    kept = weights
    if top_k < len(weights):
        # Each of k columns has a weight this large, so no smaller one is among the best k.
        bound = weights[: len(weights) // top_k * top_k].reshape(-1, top_k).max(axis=0).min()
        kept = np.sort(weights[weights >= bound])[-top_k:]
        floor = max(floor, kept[0])
    if top_p < 1:
        kept = kept[kept >= floor] if floor else kept
        total = float(kept.sum(dtype=np.float64))
        # All the weights under this bound hold less than top-p leaves out, so they need no sorting.
        ranked = np.sort(kept[kept >= (1 - top_p) * total / (2 * len(kept))])[::-1]
        floor = ranked[np.searchsorted(ranked.cumsum(dtype=np.float64), top_p * total)]
    return weights * (weights >= floor) if floor else weights


def _block_size(vocabulary: int) -> int:
    return math.isqrt(vocabulary) + 1


def _draw(weights: Logits, noise: Logits) -> int:
    """An exponential race among blocks of tokens, then within the winner.

    Unlike a walk along the cumulative sum, a race rarely changes with the rounding of other tokens'
    weights. Two small races need far fewer random numbers than one large one.
    """
    side = _block_size(len(weights))
    blocks = np.add.reduceat(weights, np.arange(0, len(weights), side))
    start = side * int(np.argmax(blocks / noise[: len(blocks)]))
    block = weights[start : start + side]
    return start + int(np.argmax(block / noise[side : side + len(block)]))


def _pick(logits: Logits, plan: Logits) -> int:
    (temperature, min_p, top_k, top_p), best = plan[:4].tolist(), int(logits.argmax())
    if temperature < _GREEDY_BELOW:
        return best
    weights = logits - logits[best]
    weights /= np.float32(temperature)
    return _draw(_truncate(np.exp(weights, out=weights), min_p, int(top_k), top_p), plan[4:])


def penalised(logits: Tensor, penalty: Tensor) -> Tensor:
    return torch.where(logits > 0, logits / penalty, logits * penalty)


def _adjusted(logits: Tensor, adjustments: Tensor | None) -> Tensor:
    if adjustments is None:
        return logits
    bias, penalty, deduction = adjustments.unbind(1)
    return penalised(logits + bias, penalty) - deduction


def choose_on_host(logits: Tensor, plans: Tensor, adjustments: Tensor | None = None) -> Tensor:
    """A token for each row, from its sampler's `plan` and `adjustments`."""
    return torch.tensor(list(map(_pick, _adjusted(logits, adjustments).numpy(), plans.numpy())))


def choose_on_device(logits: Tensor, plans: Tensor, adjustments: Tensor | None = None) -> Tensor:
    """The same tokens, with nothing read back. On a CPU it is three times as slow."""
    logits = _adjusted(logits, adjustments)
    vocabulary, side = logits.shape[1], _block_size(logits.shape[1])
    temperature, min_p, top_k, top_p, among_blocks, within = plans.split([1, 1, 1, 1, side, side], dim=1)
    peak, best = logits.max(dim=1, keepdim=True)
    weights = ((logits - peak) / temperature.clamp_min(_GREEDY_BELOW)).exp()
    ranked = weights.sort(dim=1, descending=True).values
    is_kept = (ranked >= min_p) & (torch.arange(vocabulary, device=logits.device) < top_k)
    mass = (ranked * is_kept).cumsum(dim=1, dtype=torch.float64)
    # A parallel sum may waver in its last bit among the excluded tokens, so those are never counted.
    is_short = (mass < top_p * mass[:, -1:])[:, :-1] & is_kept[:, 1:]
    floor = ranked.gather(1, is_short.sum(dim=1, keepdim=True))
    blocks = pad(weights * (weights >= floor), (0, side * side - vocabulary)).view(-1, side, side)
    winner = (blocks.sum(dim=2) / among_blocks).argmax(dim=1, keepdim=True)
    block = blocks.gather(1, winner[:, :, None].expand(-1, 1, side))[:, 0]
    drawn = winner * side + (block / within).argmax(dim=1, keepdim=True)
    return torch.where(temperature < _GREEDY_BELOW, best, drawn)[:, 0]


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
        self._temperature = 1.0 if params.temperature is None else params.temperature
        self._end_tokens = list(end_tokens)
        self.is_greedy = self._temperature < _GREEDY_BELOW
        high, low = divmod(secrets.randbits(64) if params.seed is None else params.seed % 2**64, 2**32)
        self._entropy = np.array([low, *([high] if high else []), choice, stage, 0], np.uint32)
        self._seen = set(prompt)
        self._seen_in_order = array("q", self._seen)  # Quick to copy, however long the prompt
        self._counts: Counter[int] = Counter()
        self._step = 0

    def sample(self, logits: Logits) -> int:
        logits = self._adjust(logits)
        token = int(logits.argmax()) if self.is_greedy else _pick(logits, self.plan(len(logits))[0])
        self.accept(token)
        return token

    def accept(self, *tokens: int) -> None:
        """End a step, in which these tokens were chosen."""
        self._step += 1
        for token in tokens:
            self._counts[token] += 1
            if token not in self._seen:
                self._seen.add(token)
                self._seen_in_order.append(token)

    def plan(self, vocabulary: int, draws: int = 1) -> Logits:
        """A row of settings and random numbers for each of this step's draws."""
        params = self._params
        top_k = params.top_k if params.top_k and params.top_k > 0 else vocabulary
        settings = [self._temperature, params.min_p or 0, top_k, 1 if params.top_p is None else params.top_p]
        self._entropy[-1] = self._step
        random = np.random.Generator(np.random.PCG64(self._entropy))
        plans = np.empty((draws, 4 + 2 * _block_size(vocabulary)), np.float32)
        plans[:, :4], plans[:, 4:] = settings, random.standard_exponential(plans[:, 4:].shape)
        return plans

    def edits(self) -> tuple[Edit | None, Edit | None, Edit | None]:
        """To this step's logits, in order: what is added, the repetition penalty, and what is added then."""
        params, biases = self._params, self._params.logit_bias
        bias = penalty = deduction = None
        if self._step < params.min_tokens:
            biases = {**biases, **dict.fromkeys(self._end_tokens, -math.inf)}
        if biases:
            bias = Edit(np.fromiter(biases, np.int64), np.fromiter(biases.values(), np.float32))
        if params.repetition_penalty not in (None, 1) and self._seen:
            seen = np.array(self._seen_in_order)
            penalty = Edit(seen, np.full(len(seen), params.repetition_penalty, np.float32))
        if (params.frequency_penalty or params.presence_penalty) and self._counts:
            counts = np.fromiter(self._counts.values(), np.float32)
            amounts = counts * np.float32(params.frequency_penalty) + np.float32(params.presence_penalty)
            deduction = Edit(np.fromiter(self._counts, np.int64), -amounts)
        return bias, penalty, deduction

    def adjustments(self, vocabulary: int) -> Logits:
        """Each token's bias, repetition penalty and deduction: a fixed shape, as a graph needs."""
        rows = np.zeros((3, vocabulary), np.float32)
        rows[1] = 1
        for row, edit in zip(rows, self.edits(), strict=True):
            if edit:
                row[edit.tokens] = edit.values
        rows[2] *= -1
        return rows

    def _adjust(self, logits: Logits) -> Logits:
        bias, penalty, deduction = edits = self.edits()
        logits = logits.copy() if any(edits) else logits
        if bias:
            logits[bias.tokens] += bias.values
        if penalty:
            seen = logits[penalty.tokens]
            logits[penalty.tokens] = np.where(seen > 0, seen / penalty.values, seen * penalty.values)
        if deduction:
            logits[deduction.tokens] += deduction.values
        return logits
