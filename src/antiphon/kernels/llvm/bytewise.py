"""int8 weights times int8 activations, where the processor has a dot product of bytes: VNNI, or Arm's.

Activations have a scale for each block of inputs, so that an outlier coarsens only its neighbours. Sums
within a block are exact integers and blocks are added in order, so batching changes nothing.
"""

from antiphon.kernels.llvm.emit import Emitter, Variable, fold
from antiphon.kernels.llvm.matmul import Lookahead, finish, share_of, tiling
from antiphon.kernels.llvm.rowwise import ROUNDER, source_row, task_rows
from antiphon.kernels.llvm.values import (
    F32,
    I8,
    I16,
    I32,
    LANES,
    Bytes,
    Floats,
    Int,
    Ints,
    Value,
    intrinsic,
    lane_numbers,
    vector,
)
from antiphon.kernels.weights import BLOCK, DEPTH_STEP, GROUP, PANEL

# Activations lie block by block, with a record for each row. After its codes come these three numbers.
SCALE, SCALED_SUM, _START, RECORD_BYTES = range(BLOCK, BLOCK + 16, 4)
# Bytes of weights to fetch ahead. Few rows wait on memory anyway, and are fastest with little in flight.
_FEW_ROWS, _AHEAD_OF_FEW, _AHEAD_OF_MANY = 3, 1536, 8192
_LEAST_SCALE = 1e-15  # For a group of zeros, since totals are divided by it


def quantize_blocks(
    emit: Emitter, task: Value, rows: Int, fan: Int, source_rows: Ints, x: Floats, stride: Int, width: Int,
    rounded: Bytes, blocks: Int,
) -> None:  # fmt: skip
    excess = 128 * emit.target.has_vnni  # What `_four_inputs` adds to each weight, and `_START` takes away
    for row in task_rows(emit, task, rows, fan):
        line = x + source_row(emit, source_rows, row) * stride
        for block in emit.range(0, blocks):
            left, right = (  # A buffer has a spare panel, so this reads nothing past its end.
                (lane_numbers(emit.builder) < (width - at).to(I32)).select(line.load(at), 0.0)
                for at in (block * BLOCK, block * BLOCK + LANES)
            )
            peak = fold(abs(left).max(abs(right)), Value.max).max(1e-20)
            left, right = (half.fma(127.0 / peak, ROUNDER) for half in (left, right))
            record = rounded + (block * rows * fan + row) * RECORD_BYTES
            record[0], record[LANES] = left.reinterpret(I32), right.reinterpret(I32)
            scale, whole = peak * (1 / 127), fold((left - ROUNDER) + (right - ROUNDER), Value.__add__)
            start = whole.fma(-excess, ROUNDER).reinterpret(I32) - emit.number(ROUNDER).reinterpret(I32)
            for place, number in (SCALE, scale), (SCALED_SUM, whole * scale), (_START, start):
                record[place] = number.reinterpret(I8, 4)


def add_dot(emit: Emitter, total: Value, weights: Value, four: Value) -> Value:
    """Each lane of a register gains its four weights times four activations. VNNI's weights are unsigned."""
    lanes = total.lanes
    name, shape = "llvm.aarch64.neon.sdot.v4i32.v16i8", (I8, 4 * lanes)
    if emit.target.has_vnni:  # LLVM's older spelling, in words, which newer versions still read
        name, shape = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", (I32, lanes)
    factors = (each.reinterpret(*shape).raw for each in (weights, four.splat(lanes)))
    return intrinsic(emit.builder, name, vector(I32, lanes), total.raw, *factors)


def _four_inputs(emit: Emitter, source: Bytes) -> list[Value]:
    """A word for each of a panel's columns. Joining two pairs here lets one layout serve every device."""
    pairs, lanes = source.load(0, 2 * PANEL, I16), emit.target.register_lanes
    fours = pairs.pick([at // 2 + at % 2 * PANEL for at in range(2 * PANEL)]).reinterpret(I8, 4 * PANEL)
    words = (fours + -128 if emit.target.has_vnni else fours).reinterpret(I32, PANEL)
    return [words.pick(range(at, at + lanes)) for at in range(0, PANEL, lanes)]


def matmul8(
    emit: Emitter, task: Value, rows: Int, fan: Int, expert_starts: Ints, chunks: Int,
    rounded: Bytes, weights: Bytes, scales: Floats, panels: Int, depth: Int, bias: Floats,
    residual: Floats, residual_stride: Int, out: Floats, out_stride: Int,
) -> None:  # fmt: skip
    """A tile's sums and its totals both stay in registers. That leaves room for one panel at a time."""
    most, lanes = emit.target.byte_tile, emit.target.register_lanes
    results, columns = emit.scratch(Floats, most * PANEL), range(0, PANEL, lanes)
    start, stop, earlier, own_panels = share_of(emit, task, rows, expert_starts, chunks, panels, 1)
    (tiles, tile_rows), groups = tiling(stop - start, most), depth.ceil_div(GROUP)

    def add_block(
        totals: list[list[Variable]], top: Value, first: Value, source: Bytes, ahead: Lookahead
    ) -> None:
        tile = rounded + (first // BLOCK * rows * fan + top) * RECORD_BYTES
        records = [tile + row * RECORD_BYTES for row in range(len(totals))]
        starts = (record.load(_START, 1, I32).splat(lanes) for record in records)
        sums = [[emit.variable(each) for _ in columns] for each in starts]
        for at in emit.range(0, (depth - first).min(BLOCK), DEPTH_STEP):
            ahead.fetch([source], DEPTH_STEP, is_near=False)
            for four in range(0, DEPTH_STEP, 4):
                words = _four_inputs(emit, source + (first + at + four) * PANEL)
                for record, row_sums in zip(records, sums, strict=True):
                    inputs = (record + at).load(four, 1, I32)
                    for total, word in zip(row_sums, words, strict=True):
                        total.value = add_dot(emit, total.value, word, inputs)
        for record, row_sums, row_totals in zip(records, sums, totals, strict=True):
            for exact, total in zip(row_sums, row_totals, strict=True):
                total.value = exact.value.to(F32).fma(record.load(SCALE, 1, F32), total.value)

    def multiply(count: int, top: Value, source: Bytes, steps: Floats, ahead: Lookahead) -> None:
        """Totals count in the current group's scale, which spares every block a multiplication."""
        totals = [[emit.variable(0.0, lanes) for _ in columns] for _ in range(count)]
        units = [emit.variable(0.0, lanes) for _ in columns]
        for group in emit.range(0, groups):
            for index, unit in enumerate(units):
                scale = steps.load(group * PANEL + columns[index], lanes).max(_LEAST_SCALE)
                change, unit.value = unit.value / scale, scale
                for row_totals in totals:
                    row_totals[index].value *= change
            for first in emit.range(group * GROUP, (group * GROUP + GROUP).min(depth), BLOCK):
                add_block(totals, top, first, source, ahead)
        for row, row_totals in enumerate(totals):
            for column, total, unit in zip(columns, row_totals, units, strict=True):
                results[row * PANEL + column] = total.value * unit.value

    distance = (tile_rows > _FEW_ROWS).select(emit.number(_AHEAD_OF_MANY), _AHEAD_OF_FEW)
    for (panel,) in own_panels:
        ahead, place = Lookahead(emit, tiles, depth, distance), (earlier + panel) * PANEL
        for top in emit.range(start, stop, tile_rows):
            height = tile_rows.min(stop - top)
            for count in emit.cases(height, range(1, most + 1)):
                multiply(count, top, weights + place * depth, scales + place * groups, ahead)
            for row in emit.range(top, top + height):
                y = results.load((row - top) * PANEL)
                y = finish(emit, y, bias, residual, panel * PANEL, row * residual_stride)
                out[row * out_stride + panel * PANEL] = y
