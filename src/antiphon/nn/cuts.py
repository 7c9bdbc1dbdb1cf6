"""The part of a linear layer that one tensor-parallel rank reads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from antiphon.kernels.packing import Int4Codes
from antiphon.kernels.weights import BLOCK

OUTPUTS, INPUTS = -2, -1


@dataclass(frozen=True)
class Unread:
    """Stands for a linear layer until it is cut: the call of a `Checkpoint` that would have read it."""

    prefix: str
    method: str
    arguments: tuple[object, ...]


@dataclass(frozen=True)
class Cut:
    """Part `index` of `count`, along an axis. Parts begin at multiples of `grain`, if there is room.

    No part is longer than the first.
    """

    axis: int
    index: int
    count: int
    grain: int = 1

    def span(self, length: int) -> range:
        grain = self.grain if length >= self.grain * self.count else 1
        edges = [
            min(length, grain * -(-length * part // (self.count * grain))) for part in range(self.count + 1)
        ]
        return range(edges[self.index], edges[self.index + 1])

    def matrix(self, weight: Tensor) -> Tensor:
        span = self.span(weight.shape[self.axis])
        return weight.narrow(self.axis, span.start, len(span))

    def bias(self, bias: Tensor) -> Tensor:
        if self.axis == OUTPUTS:
            return self.matrix(bias[:, None])[:, 0]
        return torch.zeros_like(bias) if self.index else bias  # The parts' results are summed.

    def codes(self, whole: Int4Codes | None) -> Int4Codes | None:
        """A cut through a group shortens the groups. None if they would be too short."""
        if whole is None:
            return None
        if self.axis == OUTPUTS:
            return Int4Codes(
                self.matrix(whole.codes), self.matrix(whole.zeros), self.matrix(whole.scales), whole.group
            )
        span = self.span(whole.shape[INPUTS])
        if (group := math.gcd(whole.group, span.start)) < BLOCK:
            return None
        groups = torch.tensor(span[::group]) // whole.group
        return Int4Codes(self.matrix(whole.codes), whole.zeros[:, groups], whole.scales[:, groups], group)


WHOLE = Cut(OUTPUTS, 0, 1)


def cut_fused(cuts: Sequence[Cut], weight: Tensor) -> Tensor:
    """For a tensor in which equally tall matrices lie side by side, one for each cut."""
    if len(cuts) < 2:
        return (cuts[0] if cuts else WHOLE).matrix(weight)
    return torch.cat(list(map(Cut.matrix, cuts, weight.chunk(len(cuts), OUTPUTS))), OUTPUTS)
