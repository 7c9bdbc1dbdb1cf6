"""int8 weights times int16 activations, and how every product shares out its work.

Sums within a scale group are exact integers and groups are added in order, so a row's result does
not depend on the tile that it falls in. That is what makes batching invisible.
"""

from collections.abc import Iterator
from itertools import product

from antiphon.kernels.llvm.emit import Emitter
from antiphon.kernels.llvm.values import (
    F32,
    I16,
    I32,
    LANES,
    Bytes,
    Floats,
    Int,
    Ints,
    Operand,
    Shorts,
    Value,
    constant,
    intrinsic,
    vector,
)
from antiphon.kernels.weights import DEPTH_STEP, GROUP, PANEL

ROW_BLOCK = 96  # Rows whose activations stay in cache while weights stream past.
_PREFETCH_BYTES = 4096


def _multiply_pairs(emit: Emitter, weights: Value, pair: Value) -> Value:
    """Products of PANEL pairs of weights with one pair of activations, summed by pair where that is free."""
    builder = emit.builder
    activations = pair.splat(LANES).reinterpret(I16, 2 * LANES)
    if emit.target.has("avx512bw"):
        return intrinsic(
            builder, "llvm.x86.avx512.pmaddw.d.512", vector(I32, 16), weights.raw, activations.raw
        )
    if emit.target.has("avx2"):
        low, high = (
            intrinsic(builder, "llvm.x86.avx2.pmadd.wd", vector(I32, 8), left.raw, right.raw)
            for left, right in zip(weights.halves(), activations.halves(), strict=True)
        )
        return low.pick(range(LANES), high)
    return weights.to(I32) * activations.to(I32)


def _sum_by_column(sums: Value) -> Value:
    if sums.lanes == PANEL:
        return sums
    return sums.pick(range(0, 2 * PANEL, 2)) + sums.pick(range(1, 2 * PANEL, 2))


def share_of(
    emit: Emitter, task: Value, rows: Value, expert_starts: Ints, chunks: Value, panels: Value, breadth: int
) -> tuple[Value, Value, Value, Iterator[list[Value]]]:
    """A task is one chunk of the panels, for one block of rows or, given `expert_starts`, one expert.

    Returns the bounds of its rows, the count of earlier experts' panels, and a loop over its own,
    `breadth` at a time.
    """
    block, chunk = task // chunks, task % chunks
    start, expert = emit.variable(block * ROW_BLOCK), emit.variable(0)
    stop = emit.variable((start.value + ROW_BLOCK).min(rows))
    with emit.when(expert_starts.is_given()):
        start.value, stop.value, expert.value = expert_starts[block], expert_starts[block + 1], block
    begin, end = (panels.ceil_div(breadth) * each // chunks * breadth for each in (chunk, chunk + 1))
    end = (start.value < stop.value).select(end.min(panels), 0)
    length = (end - begin).max(0).ceil_div(breadth)  # Each side reads one unbroken stretch of memory.
    lefts = emit.range(begin, begin + length)
    abreast = ([(left + length * side).min(end - 1) for side in range(breadth)] for left in lefts)
    return start.value, stop.value, expert.value * panels, abreast


def tiling(rows: Value, most: int) -> tuple[Value, Value]:
    """The fewest tiles that cover the rows, and their height."""
    tiles = rows.ceil_div(most).max(1)
    return tiles, rows.ceil_div(tiles)


class Lookahead:
    """With several tiles, each fetches its share of the next panels, so memory works while they compute."""

    def __init__(
        self, emit: Emitter, tiles: Value, depth: Value, distance: Operand = _PREFETCH_BYTES
    ) -> None:
        self._pace = emit.number(DEPTH_STEP * PANEL).ceil_div(tiles)
        self._ahead = emit.variable((tiles > 1).select(depth * PANEL, distance))

    def fetch(self, sources: list[Bytes], inputs: int, is_near: bool = True) -> None:
        for source, line in product(sources, range(0, inputs * PANEL, 64)):
            (source + (self._ahead.value + line)).prefetch(is_near)
        self._ahead.value += self._pace * inputs // DEPTH_STEP


def finish(emit: Emitter, products: Value, bias: Floats, residual: Floats, column: Value, at: Value) -> Value:
    y = emit.variable(products)
    with emit.when(bias.is_given()):
        y.value += bias.load(column)
    with emit.when(residual.is_given()):
        y.value += residual.load(at + column)
    return y.value


def matmul(
    emit: Emitter, task: Value, rows: Int, fan: Int, expert_starts: Ints, chunks: Int,
    rounded: Shorts, x_scales: Floats, weights: Bytes, scales: Floats, panels: Int, depth: Int, bias: Floats,
    residual: Floats, residual_stride: Int, out: Floats, out_stride: Int,
) -> None:  # fmt: skip
    """Activations lie group by group, so that a tile's rows are at fixed distances from one address."""
    most, breadth = emit.target.int_tile, emit.target.panels_abreast
    sum_lanes = PANEL if emit.target.has("avx2") else 2 * PANEL
    totals = emit.scratch(Floats, breadth * most * PANEL)
    start, stop, earlier, own_panels = share_of(emit, task, rows, expert_starts, chunks, panels, breadth)
    (tiles, tile_rows), groups = tiling(stop - start, most), depth.ceil_div(GROUP)

    def add_group(count: int, top: Value, group: Value, abreast: list[Value], ahead: Lookahead) -> None:
        zero, first = constant(emit.builder, I32, 0, sum_lanes), group * GROUP
        sums = [[emit.variable(zero) for _ in abreast] for _ in range(count)]
        lines = rounded + (group * rows * fan + top) * GROUP
        sources = [weights + (earlier + panel) * depth * PANEL for panel in abreast]
        # Tall tiles fill the registers, and unrolling them as far would spill.
        step = DEPTH_STEP if count <= 2 else 4 if count * breadth <= most else 2
        for at in emit.range(0, (depth - first).min(GROUP), step):
            ahead.fetch(sources, step)
            for pair in range(0, step, 2):
                packed = [
                    (each + (first + at) * PANEL).load(pair * PANEL, 2 * PANEL).to(I16) for each in sources
                ]
                for row, row_sums in enumerate(sums):
                    both = (lines + at).load(row * GROUP + pair, 1, I32)
                    for total, each in zip(row_sums, packed, strict=True):
                        total.value += _multiply_pairs(emit, each, both)
        for side, panel in enumerate(abreast):
            scale = scales.load(((earlier + panel) * groups + group) * PANEL)
            for row, row_sums in enumerate(sums):
                place, exact = (row * breadth + side) * PANEL, _sum_by_column(row_sums[side].value).to(F32)
                totals[place] = exact.fma(scale, totals.load(place))

    for abreast in own_panels:
        ahead = Lookahead(emit, tiles, depth)
        for top in emit.range(start, stop, tile_rows):
            height = tile_rows.min(stop - top)
            for place in emit.range(0, height * (breadth * PANEL), PANEL):
                totals[place] = emit.number(0.0, PANEL)
            for count in emit.cases(height, range(1, most + 1)):
                for group in emit.range(0, groups):
                    add_group(count, top, group, abreast, ahead)
            for row in emit.range(0, height):
                for side, panel in enumerate(abreast):
                    y = totals.load((row * breadth + side) * PANEL) * x_scales[top + row]
                    y = finish(emit, y, bias, residual, panel * PANEL, (top + row) * residual_stride)
                    out[(top + row) * out_stride + panel * PANEL] = y
