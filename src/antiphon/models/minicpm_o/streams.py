"""What the flow's networks share. Tensors are (streams, time, width), and caches (..., time, width)."""

import math
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from antiphon.kernels.ops import Ops
from antiphon.kernels.weights import Linear, Norm

_RECENT_FRAMES = 100  # A stream attends to this many more than its voice has.

Memory = dict[Hashable, Tensor]


class Past:
    """Reads what a batch of streams remembered, and gathers what they will remember next, if anything."""

    def __init__(self, memories: Sequence[Memory], voice_frames: int, goes_on: bool) -> None:
        self._old, self._voice_frames = memories, voice_frames
        self.most_frames = voice_frames + _RECENT_FRAMES
        self.new: list[Memory] = [{} for _ in memories] if goes_on else []

    def get(self, key: Hashable) -> list[Tensor]:
        parts = [memory[key] for memory in self._old if key in memory]
        return [torch.cat(parts)] if len(parts) > 1 else parts

    def put(self, key: Hashable, make: Callable[[], Tensor]) -> None:
        if self.new:
            for memory, part in zip(self.new, make().chunk(len(self.new)), strict=True):
                memory[key] = part

    def trimmed(self, first: Tensor, second: Tensor) -> Tensor:
        """The ends of the two as one cache, which are not always the voice and the newest frames."""
        head, total = self._voice_frames, first.shape[-2] + second.shape[-2]
        parts = [first, second]
        if total > self.most_frames:
            parts = [first[..., :head, :], second[..., : max(0, head - first.shape[-2]), :]]
            parts += [first[..., total - _RECENT_FRAMES :, :], second[..., -_RECENT_FRAMES:, :]]
        return torch.cat(parts, dim=-2)


def angles(values: Tensor, count: int) -> Tensor:
    steps = torch.arange(count, device=values.device)
    return values[:, None] * torch.exp(steps * (-math.log(10_000) / count))


def normed(ops: Ops[Tensor], x: Tensor, norm: Norm) -> Tensor:
    return ops.norm(x.flatten(0, -2), norm).view(x.shape)


def convolve(ops: Ops[Tensor], x: Tensor, linear: Linear) -> Tensor:
    """With no padding."""
    return ops.linear(x.unfold(1, linear.inputs // x.shape[2], 1).flatten(2), linear)


def heads(x: Tensor, size: int) -> Tensor:
    return x.unflatten(-1, (-1, size)).transpose(-2, -3)
