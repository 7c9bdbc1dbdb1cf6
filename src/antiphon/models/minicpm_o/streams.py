"""What the flow's networks share. Tensors are (streams, time, width), and caches (..., time, width)."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from antiphon.kernels.ops import Ops
from antiphon.kernels.weights import Linear, Norm

RECENT_FRAMES = 100  # A stream attends to this many more than its voice has.

Memory = dict[Hashable, Any]  # Tensors, or lists of parts


class Past:
    """Reads what a batch of streams remembered, and gathers what they will remember next, if anything."""

    def __init__(self, memories: Sequence[Memory], voice_frames: int, goes_on: bool) -> None:
        self._old, self._voice_frames = memories, voice_frames
        self.most_frames = voice_frames + RECENT_FRAMES
        self.new: list[Memory] = [{} for _ in memories] if goes_on else []

    def get(self, key: Hashable) -> list[Tensor]:
        parts = [memory[key] for memory in self._old if key in memory]
        return [torch.cat(parts)] if len(parts) > 1 else parts

    def put(self, key: Hashable, make: Callable[[], Tensor]) -> None:
        if self.new:
            for memory, part in zip(self.new, make().chunk(len(self.new)), strict=True):
                memory[key] = part

    def get_parts(self, key: Hashable) -> list[Tensor]:
        """A large cache stays in the parts that made it, since joining them would copy it at every call."""
        caches = [memory[key] for memory in self._old if key in memory]
        if len(caches) > 1:
            return [torch.cat([torch.cat(parts, dim=-2) for parts in caches])]
        return caches[0] if caches else []

    def put_parts(self, key: Hashable, parts: list[Tensor]) -> None:
        for stream, memory in enumerate(self.new):
            own = [part[stream, None] for part in self._ends(parts)]
            # A view holds all that it is of, and on a GPU a copy costs little.
            memory[key] = own if len(self.new) == 1 and own[0].is_cpu else [torch.cat(own, dim=-2)]

    def trimmed(self, *parts: Tensor) -> Tensor:
        return torch.cat(self._ends(parts), dim=-2)

    def _ends(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """The ends of the parts as one cache, which are not always the voice and the newest frames."""
        total = frames_in(parts)
        if total <= self.most_frames:
            return list(parts)
        return [*_between(parts, 0, self._voice_frames), *_between(parts, total - RECENT_FRAMES, total)]


def frames_in(parts: Sequence[Tensor]) -> int:
    return sum(part.shape[-2] for part in parts)


def _between(parts: Sequence[Tensor], start: int, stop: int) -> Iterator[Tensor]:
    for part in parts:
        if start < part.shape[-2] and stop > 0:
            yield part[..., max(start, 0) : stop, :]
        start, stop = start - part.shape[-2], stop - part.shape[-2]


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
