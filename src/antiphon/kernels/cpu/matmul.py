"""int8 weights times int16 activations.

Sums within a scale group are exact integers and groups are added in order, so a row's result does
not depend on the tile that it falls in. That is what makes batching invisible.
"""

from collections.abc import Iterator

from antiphon.kernels.cpu.emit import Emitter
from antiphon.kernels.cpu.values import (
    F32,
    I16,
    I32,
    LANES,
    Bytes,
    Floats,
    Int,
    Ints,
    Shorts,
    Value,
    constant,
    intrinsic,
    vector,
)
from antiphon.kernels.weights import DEPTH_STEP, GROUP, PANEL

ROW_BLOCK = 96  # Rows whose activations stay in cache while weights stream past.
_PREFETCH_BYTES = 1024


def _multiply_pairs(emit: Emitter, weights: Value, pair: Value) -> Value:
    """Products of PANEL pairs of weights with one pair of activations, summed by pair where that is free."""
    builder = emit.builder
    activations = pair.splat(LANES).reinterpret(I16, 2 * LANES)
    if emit.target.has("avx512bw"):  # LLVM joins this and the addition into one VNNI instruction.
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
    emit: Emitter, task: Value, rows: Value, expert_starts: Ints, chunks: Value, panels: Value
) -> tuple[Value, Value, Value, Iterator[Value]]:
    """A task is one chunk of the panels, for one block of rows or, given `expert_starts`, one expert.

    Returns its first row, the end of its rows, the count of earlier experts' panels, and its own panels.
    """
    block, chunk = task // chunks, task % chunks
    start, expert = emit.variable(block * ROW_BLOCK), emit.variable(0)
    stop = emit.variable((start.value + ROW_BLOCK).min(rows))
    with emit.when(expert_starts.is_given()):
        start.value, stop.value, expert.value = expert_starts[block], expert_starts[block + 1], block
    end = (start.value < stop.value).select(panels * (chunk + 1) // chunks, 0)
    return start.value, stop.value, expert.value * panels, emit.range(panels * chunk // chunks, end)


def finish(emit: Emitter, products: Value, bias: Floats, residual: Floats, column: Value, at: Value) -> Value:
    y = emit.variable(products)
    with emit.when(bias.is_given()):
        y.value += bias.load(column)
    with emit.when(residual.is_given()):
        y.value += residual.load(at + column)
    return y.value


def matmul(
    emit: Emitter, task: Value, rows: Int, expert_starts: Ints, chunks: Int,
    rounded: Shorts, rounded_stride: Int, x_scales: Floats,
    weights: Bytes, scales: Floats, panels: Int, depth: Int, bias: Floats,
    residual: Floats, residual_stride: Int, out: Floats, out_stride: Int,
) -> None:  # fmt: skip
    most = emit.target.int_tile
    sum_lanes = PANEL if emit.target.has("avx2") else 2 * PANEL
    totals = emit.scratch(Floats, most * PANEL)
    start, stop, earlier, own_panels = share_of(emit, task, rows, expert_starts, chunks, panels)
    tiles = (stop - start).ceil_div(most).max(1)
    tile_rows = (stop - start).ceil_div(tiles)
    groups = depth.ceil_div(GROUP)
    # With several tiles, each fetches its share of the next panel, so memory works while they compute.
    step_bytes = DEPTH_STEP * PANEL
    prefetch_step = emit.number(step_bytes).ceil_div(tiles)
    prefetch_start = (tiles > 1).select(depth * PANEL, _PREFETCH_BYTES)

    for panel in own_panels:
        panel_weights = weights + (earlier + panel) * depth * PANEL
        panel_scales = scales + (earlier + panel) * groups * PANEL
        ahead = emit.variable(prefetch_start)
        for top in emit.range(start, stop, tile_rows):
            height = tile_rows.min(stop - top)
            for count in emit.cases(height, range(1, most + 1)):
                lines = [rounded + (top + row) * rounded_stride for row in range(count)]
                for row in range(count):
                    totals[row * PANEL] = emit.number(0.0, PANEL)
                for group in emit.range(0, groups):
                    sums = [emit.variable(constant(emit.builder, I32, 0, sum_lanes)) for _ in lines]
                    # Tall tiles fill the registers, and unrolling them as far would spill.
                    step = DEPTH_STEP if count <= 2 else 4
                    for at in emit.range(group * GROUP, ((group + 1) * GROUP).min(depth), step):
                        for line in range(0, step * PANEL, 64):
                            (panel_weights + (ahead.value + line)).prefetch()
                        ahead.value += prefetch_step * step // DEPTH_STEP
                        for pair in range(0, step, 2):
                            packed = panel_weights.load((at + pair) * PANEL, 2 * PANEL).to(I16)
                            for line_start, total in zip(lines, sums, strict=True):
                                total.value += _multiply_pairs(
                                    emit, packed, line_start.load(at + pair, 1, I32)
                                )
                    scale = panel_scales.load(group * PANEL)
                    for row, total in enumerate(sums):
                        exact = _sum_by_column(total.value).to(F32)
                        totals[row * PANEL] = exact.fma(scale, totals.load(row * PANEL))
            for index in emit.range(0, height):
                y, column = totals.load(index * PANEL) * x_scales[top + index], panel * PANEL
                y = finish(emit, y, bias, residual, column, (top + index) * residual_stride)
                out[(top + index) * out_stride + column] = y
