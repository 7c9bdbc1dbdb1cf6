"""From speech codes to a mel, by flow matching. A stream's solver step is recorded once, and replayed."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import mish, normalize, pad, scaled_dot_product_attention, silu

from antiphon.kernels.ops import Ops
from antiphon.kernels.weights import Linear, Norm
from antiphon.models.minicpm_o.conformer import LOOK_AHEAD, Conformer
from antiphon.models.minicpm_o.features import BANDS, CODES_A_SECOND
from antiphon.models.minicpm_o.streams import (
    RECENT_FRAMES,
    Memory,
    Past,
    angles,
    convolve,
    frames_in,
    heads,
    normed,
)
from antiphon.nn.checkpoint import Checkpoint

MAX_STREAMS = 8  # In one batch
_STEPS = 10
_NOISE_FRAMES = 10_000  # More than the longest voice and the longest speech together
_REACH = 2  # Of a block's convolutions, into the past
_CALL_FRAMES = 2 * (CODES_A_SECOND + LOOK_AHEAD)
_LEAST_ROOM = 512  # For a recorded step's cache. Voices of up to eight seconds share that recording.
_COPIES_IN_A_BATCH = 1.4  # The next cache, and a solver step's part of the last, joined and padded


def cached_frames(memory: Memory) -> int:
    return frames_in(memory.get(("cache", 0), ()))


def _lengthened(x: Tensor, frames: int) -> Tensor:
    return pad(x, (0, 0, 0, frames - x.shape[-2]))


@dataclass
class _Step:
    """What a solver step's blocks are given, and what they leave for the stream's next call."""

    ends: Tensor  # The places of a convolution's last inputs, counting its tail
    seen: Tensor | None
    goes_on: bool
    caches: list[Tensor] = field(default_factory=list)
    tails: list[Tensor] = field(default_factory=list)

    def convolve(self, ops: Ops[Tensor], tail: Tensor, x: Tensor, linear: Linear) -> Tensor:
        x = torch.cat([tail, x], dim=1)
        self.tails.append(x.index_select(1, self.ends))
        return convolve(ops, x, linear)


def _modulated(ops: Ops[Tensor], x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return normed(ops, x, Norm(scale, shift, 1e-6))


class _DitBlock:
    def __init__(self, weights: Checkpoint) -> None:
        attention, layers = weights / "attn", weights / "conv.block"
        self._qkv, self._output = attention.linear("to_q", "to_k", "to_v"), attention.linear("proj")
        self._query_norm, self._key_norm = (attention.norm(f"{kind}_norm", 1e-5) for kind in "qk")
        self._first, self._norm, self._second = layers.linear("1"), layers.norm("3", 1e-5), layers.linear("6")
        self._up, self._down = weights.linear("mlp.fc1"), weights.linear("mlp.fc2")
        self._size, self.width = len(self._key_norm.weight), self._output.inputs

    def __call__(
        self, ops: Ops[Tensor], x: Tensor, by: Sequence[Tensor], old: list[Tensor], tails: Tensor, step: _Step
    ) -> Tensor:
        """`by` holds a shift, a scale and a gate for the attention, the MLP and the convolutions."""
        qkv = ops.linear(_modulated(ops, x, *by[:2]), self._qkv)
        queries, keys, values = heads(qkv, self._size).chunk(3, dim=1)
        new = torch.cat([normed(ops, keys, self._key_norm), values], dim=3)
        step.caches += [new] * step.goes_on
        keys, values = torch.cat([new, *old], dim=2).chunk(2, dim=3)
        y = scaled_dot_product_attention(normed(ops, queries, self._query_norm), keys, values, step.seen)
        x = x.addcmul(by[2], ops.linear(y.transpose(1, 2).flatten(2), self._output))
        y = step.convolve(ops, tails[:, 0], _modulated(ops, x, *by[6:8]), self._first)
        y = step.convolve(ops, tails[:, 1], mish(normed(ops, y, self._norm)), self._second)
        x = x.addcmul(by[8], y)
        y = ops.gelu(ops.linear(_modulated(ops, x, *by[3:5]), self._up), tanh=True)
        return x.addcmul(by[5], ops.linear(y, self._down))


def _modulations(estimator: Checkpoint, blocks: list[Checkpoint], times: Tensor) -> Tensor:
    """(steps, rows, width): nine rows for each block, and two for the last layer."""
    turns = angles(1000 * times, estimator.read("t_embedder.mlp.0.weight").shape[1] // 2)
    first, second = (estimator.projection(f"t_embedder.mlp.{index}") for index in (0, 2))
    time = silu(second(silu(first(torch.cat([turns.cos(), turns.sin()], dim=1)))))
    rows = [each.projection("adaLN_modulation.1")(time) for each in (*blocks, estimator / "final_layer")]
    modulations = torch.cat(rows, dim=1).unflatten(1, (-1, time.shape[1]))
    modulations[:, 1::3] += 1
    return modulations


class MelFlow:
    def __init__(self, root: Checkpoint, guidance: float) -> None:
        """`root` must have a backend that does not quantise."""
        estimator, backend = root / "decoder.estimator", root.backend
        blocks = (estimator / "blocks").numbered("mlp.fc1.weight")
        self._backend, self._guidance = backend, guidance
        self._encode, self._speaker = Conformer(root), root.projection("spk_embed_affine_layer")
        self._input, self._output = estimator.linear("in_proj"), estimator.linear("final_layer.linear")
        self._blocks = list(map(_DitBlock, blocks))
        noise = torch.randn(_NOISE_FRAMES, BANDS, generator=torch.Generator().manual_seed(0))
        self.noise = noise.to(backend.device)
        times = 1 - torch.cos(torch.linspace(0, 1, _STEPS + 1) * math.pi / 2)
        self._strides: list[float] = times.diff().tolist()
        self._modulations = _modulations(estimator, blocks, times[:-1].to(backend.device))
        # Keys and values in float32, for each solver step, with and without guidance
        self._frame_bytes = 2 * 4 * _STEPS * 2 * sum(block.width for block in self._blocks)
        # A graph keeps a copy of its batch's caches for good, so those of long voices have smaller batches.
        self._recorded = cache(
            lambda room: backend.replaying(
                partial(self._step, True), max(1, MAX_STREAMS // (room // _LEAST_ROOM) ** 2)
            )
        )

    def held_bytes(self, streams: Iterable[int], primed: Iterable[int]) -> int:
        """At the peak, for streams and for primed voices, each given by the frames of its voice."""
        kept = sorted(frames + RECENT_FRAMES for frames in streams)
        frames = sum(kept) + _COPIES_IN_A_BATCH * sum(kept[-MAX_STREAMS:]) + sum(primed)
        return int(frames * self._frame_bytes)

    def __call__(
        self, codes: Tensor, speakers: Tensor, known: Tensor, past: Past, start: int, is_last: bool
    ) -> Tensor:
        """Two frames for each code but the look-ahead. `known` are the first of them: a voice's own."""
        means = self._encode(codes, past, is_last)
        streams, frames, _ = means.shape
        speakers = self._speaker(normalize(speakers, dim=1))[:, None].expand_as(means)
        given = torch.cat([means, speakers, _lengthened(known, frames).expand_as(means)], dim=2)
        x = self.noise[start : start + frames].expand(streams, -1, -1)
        blank = x.new_zeros(()).expand(streams, 2, len(self._blocks), 2, _REACH, self._input.outputs)
        is_replayed = start and self._backend.runs_behind
        run = (
            partial(self._replay, past.most_frames)
            if is_replayed
            else partial(self._step, bool(past.new), None)
        )
        for index, (stride, by) in enumerate(zip(self._strides, self._modulations, strict=True)):
            old = past.get_parts(("cache", index))
            [tails] = past.get(("tails", index)) or [blank]
            velocity, *left = run(x, given, by.expand(streams, -1, -1), tails, *old)
            if past.new:
                past.put_parts(("cache", index), [left[0], *old])
                past.put(("tails", index), left[1].contiguous)
            x = x.add(velocity, alpha=stride)
        return x

    def _replay(
        self, most_frames: int, x: Tensor, given: Tensor, by: Tensor, tails: Tensor, *old: Tensor
    ) -> tuple[Tensor, ...]:
        """A recording has fixed shapes, so the frames and the cache are padded, and the padding is masked."""
        frames, room = x.shape[1], max(_LEAST_ROOM, 1 << (most_frames - 1).bit_length())
        seen = x.new_zeros(len(x), _CALL_FRAMES + room, dtype=torch.bool)
        seen[:, :frames].fill_(True)
        seen[:, _CALL_FRAMES : _CALL_FRAMES + frames_in(old)].fill_(True)
        x, given = _lengthened(x, _CALL_FRAMES), _lengthened(given, _CALL_FRAMES)
        whole = _lengthened(torch.cat(old, dim=-2), room)
        velocity, new, tails = self._recorded(room)(seen, x, given, by, tails, whole)
        return velocity[:, :frames], new[..., :frames, :], tails

    def _step(
        self, goes_on: bool, seen: Tensor | None, x: Tensor, given: Tensor, by: Tensor, tails: Tensor,
        *old: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        """The velocity, and if the stream goes on, its new keys and values and its convolutions' tails.

        Those are (streams, with and without guidance, blocks, ...).
        """
        frames = x.shape[1] if seen is None else seen[0, : x.shape[1]].sum()
        mask = None if seen is None else seen[:1, None, None].float().log()  # A batch's streams are alike.
        step, rows = _Step(torch.arange(_REACH, device=x.device) + frames, mask, goes_on), by[0].unbind()

        def estimate(ops: Ops[Tensor], y: Tensor) -> Tensor:
            y = ops.linear(y, self._input)
            for index, block in enumerate(self._blocks):
                *cache, tail = (each[:, :, index].flatten(0, 1) for each in (*old, tails))
                y = block(ops, y, rows[9 * index : 9 * index + 9], cache, tail, step)
            return ops.linear(_modulated(ops, y, *rows[-2:]), self._output)

        pair = torch.stack([torch.cat([x, given], dim=2), pad(x, (0, given.shape[2]))], dim=1)
        y = self._backend.compile(estimate)(pair.flatten(0, 1))
        velocity = y[1::2].lerp(y[::2], 1 + self._guidance)
        if not goes_on:
            return (velocity,)
        caches, tails = (torch.stack(each, 1).unflatten(0, (-1, 2)) for each in (step.caches, step.tails))
        return velocity, caches, tails.unflatten(2, (-1, 2))
