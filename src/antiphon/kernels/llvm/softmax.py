"""Attention's running result for one query, which can be merged with that of other keys."""

from antiphon.kernels.llvm.emit import Emitter, fold
from antiphon.kernels.llvm.rowwise import exp
from antiphon.kernels.llvm.values import LANES, Floats, Int, Ints, Value
from antiphon.kernels.weights import round_up

UNSEEN = -1e30


def weight_of(raw: Value, top: Value) -> Value:
    """The floor keeps later products clear of denormal numbers, which are slow."""
    return (raw > (top - 60.0).max(UNSEEN)).select(exp(raw - top), 0.0)


class Softmax:
    """Sums of weighted values, a vector of their weights, and the peak score."""

    SPARE = 2 * LANES

    def __init__(self, emit: Emitter, memory: Floats, index: Value | int, padded: Value) -> None:
        self._emit, self._padded = emit, padded
        self.sums = memory + (padded + self.SPARE) * index
        self.mass, self.peak = self.sums + padded, self.sums + (padded + LANES)

    def clear(self) -> None:
        for at in self._emit.range(0, self._padded + LANES, LANES):
            self.sums[at] = self._emit.number(0.0, LANES)
        self.peak[0] = UNSEEN

    def merge(self, other: "Softmax") -> None:
        top = self.peak[0].max(other.peak[0])
        own, others = weight_of(self.peak[0], top), weight_of(other.peak[0], top)
        for at in self._emit.range(0, self._padded + LANES, LANES):
            self.sums[at] = self.sums.load(at) * own + other.sums.load(at) * others
        self.peak[0] = top

    def write(self, out: Floats, size: Value) -> None:
        mass = fold(self.mass.load(0), Value.__add__)
        for at, lanes in self._emit.sweep(size):
            out[at] = self.sums.load(at, lanes) / mass


def part_width(heads: int, size: int) -> int:
    """The floats that one segment of one row leaves for `join`."""
    return heads * (round_up(size, LANES) + Softmax.SPARE)


def join(
    emit: Emitter, task: Value, splits: Ints, parts: Floats, out: Floats, out_stride: Int,
    heads: Int, size: Int,
) -> None:  # fmt: skip
    """A task is one row whose segments went to several tiles: the row, the first of those, and their end."""
    split, padded = splits + task * 3, size.ceil_div(LANES) * LANES
    total = Softmax(emit, emit.scratch(Floats, padded + Softmax.SPARE), 0, padded)
    for head in emit.range(0, heads):
        total.clear()
        for tile in emit.range(split[1], split[2]):
            total.merge(Softmax(emit, parts, tile * heads + head, padded))
        total.write(out + (split[0] * out_stride + head * size), size)
