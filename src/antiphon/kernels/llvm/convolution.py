"""Float32 kernels for networks that are not quantised. Channels are last, so a row is one time or pixel."""

import math

from antiphon.kernels.llvm.emit import Emitter
from antiphon.kernels.llvm.rowwise import ROUNDER, exp
from antiphon.kernels.llvm.values import F32, I32, LANES, Bytes, Floats, Int, Ints, Shorts, Value

STRIP = 4 * LANES  # Output channels whose weights are stored side by side
MOST_ROWS = 192  # Of one task
TILE_ROWS = 6
SWEPT_ROWS = 64  # Of one task of the other kernels
_BLOCK = 128  # Inputs whose weights stay in the cache while a task's rows pass


def convolve(
    emit: Emitter, task: Value, count: Int, task_rows: Int, x: Floats, set_stride: Int, line_rows: Int,
    line_stride: Int, stride: Int, taps: Ints, tap_count: Int, depth: Int, weights: Bytes, itemsize: Int,
    bias: Floats, out: Floats, outputs: Int,
) -> None:  # fmt: skip
    """Each of `count` rows reads `depth` inputs at each of the offsets `taps`. A linear layer has one tap.

    Weights are (sets, strips, taps, depth, STRIP), in float32 or bfloat16, and each set has rows of its own.
    """
    sums = emit.target.float_sums
    height, breadth = min(TILE_ROWS, sums), max(1, sums // TILE_ROWS)
    block, totals = emit.scratch(Floats, _BLOCK * STRIP), emit.scratch(Floats, MOST_ROWS * STRIP)
    origins, strips = emit.scratch(Ints, MOST_ROWS), outputs.ceil_div(STRIP)
    blocks = count.ceil_div(task_rows)
    own, top, left = task // strips // blocks, task // strips % blocks * task_rows, task % strips * STRIP
    x, out, earlier = x + own * set_stride, out + own * count * outputs, own * strips * STRIP + left
    rows, width = task_rows.min(count - top), (outputs - left).min(STRIP)
    tiles, vectors = rows.ceil_div(height), width.ceil_div(LANES)
    # Each tile fetches its share of the next block, so memory works while they compute.
    prefetch_step = (itemsize * STRIP).ceil_div(tiles).min(64)

    def load_block(source: Bytes, size: Value) -> None:
        for kind in emit.cases(itemsize, (2, 4)):
            for at in emit.range(0, size * STRIP, LANES):
                if kind == 2:
                    block[at] = (Shorts(emit.builder, source.raw).load(at).to(I32) << 16).reinterpret(F32)
                else:
                    block[at] = Floats(emit.builder, source.raw).load(at)

    def add_tile(inputs: Floats, size: Value, tile: Value, column: Value, abreast: int, ahead: Bytes) -> None:
        lines = [inputs + origins[tile * height + row] for row in range(height)]
        partial = [[emit.variable(0.0, LANES) for _ in range(abreast)] for _ in lines]
        for at in emit.range(0, size):
            (ahead + at * prefetch_step).prefetch()
            factors = [block.load(at * STRIP + column + side * LANES) for side in range(abreast)]
            for line, row_sums in zip(lines, partial, strict=True):
                value = line[at]
                for total, factor in zip(row_sums, factors, strict=True):
                    total.value = factor.fma(value, total.value)
        for row, row_sums in enumerate(partial):
            for side, total in enumerate(row_sums):
                place = (tile * height + row) * STRIP + column + side * LANES
                totals[place] = totals.load(place) + total.value

    for row in emit.range(0, tiles * height):
        index = top + row.min(rows - 1)  # Spare rows repeat the last.
        origins[row] = index // line_rows * line_stride + index % line_rows * stride
        for column in range(0, STRIP, LANES):
            totals[row * STRIP + column] = bias.load(earlier + column)
    for tap in emit.range(0, tap_count):
        for first in emit.range(0, depth, _BLOCK):
            size, inputs = (depth - first).min(_BLOCK), x + (taps[tap] + first)
            source = weights + ((earlier * tap_count + tap * STRIP) * depth + first * STRIP) * itemsize
            load_block(source, size)
            for vector in emit.range(0, vectors, breadth):
                for abreast in emit.cases((vectors - vector).min(breadth), range(1, breadth + 1)):
                    for tile in emit.range(0, tiles):
                        ahead = source + size * (itemsize * STRIP + tile * prefetch_step)
                        add_tile(inputs, size, tile, vector * LANES, abreast, ahead)
    for row in emit.range(0, rows):
        for at, lanes in emit.sweep(width):
            out[(top + row) * outputs + left + at] = totals.load(row * STRIP + at, lanes)


def mix(
    emit: Emitter, task: Value, width: Int, factors: Floats, inputs: Int, outputs: Int, x: Floats,
    x_stride: Int, x_step: Int, out: Floats, out_stride: Int, out_step: Int,
) -> None:  # fmt: skip
    """A task multiplies a small matrix by one group of long rows. Groups are a step apart."""
    for count in emit.cases(inputs, (6, 7)):
        for at, lanes in emit.sweep(width):
            given = [x.load(task * x_step + x_stride * row + at, lanes) for row in range(count)]
            for row in emit.range(0, outputs):
                total = given[0] * factors[row * count]
                for index, value in enumerate(given[1:], 1):
                    total = value.fma(factors[row * count + index], total)
                out[task * out_step + row * out_stride + at] = total


def _squared_sine(x: Value) -> Value:
    """Its period is pi, so whole half turns are dropped, and then a Taylor series is close enough."""
    turns = x.fma(1 / math.pi, ROUNDER) - ROUNDER
    for part in (3.140625, 0.0009675025939941406, 1.509957990978376e-07):  # Pi, in parts with exact products
        x = turns.fma(-part, x)
    square = x * x
    series = square.fma(-1 / math.factorial(11), 1 / math.factorial(9))
    for coefficient in (-1 / math.factorial(7), 1 / math.factorial(5), -1 / 6, 1.0):
        series = series.fma(square, coefficient)
    return series * series * square


def snake(
    emit: Emitter, task: Value, count: Int, width: Int, x: Floats, out: Floats, rate: Floats, gain: Floats
) -> None:
    for row in emit.range(task * SWEPT_ROWS, ((task + 1) * SWEPT_ROWS).min(count)):
        for at, lanes in emit.sweep(width):
            value = x.load(row * width + at, lanes)
            out[row * width + at] = _squared_sine(value * rate.load(at, lanes)).fma(
                gain.load(at, lanes), value
            )


def moments(emit: Emitter, task: Value, count: Int, width: Int, x: Floats, out: Floats) -> None:
    """For each channel of the task's rows: their mean, and the sum of their squared distances from it."""
    top, stop = task * SWEPT_ROWS, ((task + 1) * SWEPT_ROWS).min(count)
    for at, lanes in emit.sweep(width):
        mean, squares = emit.variable(0.0, lanes), emit.variable(0.0, lanes)
        for row in emit.range(top, stop):
            mean.value += x.load(row * width + at, lanes)
        mean.value /= (stop - top).to(F32)
        for row in emit.range(top, stop):
            distance = x.load(row * width + at, lanes) - mean.value
            squares.value = distance.fma(distance, squares.value)
        out[task * 2 * width + at], out[(task * 2 + 1) * width + at] = mean.value, squares.value


def rescale(
    emit: Emitter, task: Value, count: Int, width: Int, x: Floats, out: Floats, mean: Floats, scale: Floats,
    bias: Floats, silu: Int,
) -> None:  # fmt: skip
    for row in emit.range(task * SWEPT_ROWS, ((task + 1) * SWEPT_ROWS).min(count)):
        for at, lanes in emit.sweep(width):
            centred = x.load(row * width + at, lanes) - mean.load(at, lanes)
            y = centred.fma(scale.load(at, lanes), bias.load(at, lanes))
            out[row * width + at] = (silu > 0).select(y / (exp(y * -1.0) + 1.0), y)
