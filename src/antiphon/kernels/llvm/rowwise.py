"""Kernels that treat each row alone: norms, activations, rotation and quantising."""

import math
from collections.abc import Iterator

from antiphon.kernels.llvm.emit import Emitter
from antiphon.kernels.llvm.values import F32, I32, Float, Floats, Int, Ints, Shorts, Value
from antiphon.kernels.weights import GROUP

ROWS_PER_TASK = 4
ROUNDER = 1.5 * 2**23  # Adding this rounds a float and leaves the integer in its low bits.


def task_rows(emit: Emitter, task: Value, rows: Value, fan: Value | int = 1) -> Iterator[Value]:
    """This task's rows, in a buffer that holds `fan` rows for each of the step's."""
    start = task * ROWS_PER_TASK
    return emit.range(start * fan, (start + ROWS_PER_TASK).min(rows) * fan)


def exp(x: Value) -> Value:
    """e^x as 2^n times a Taylor polynomial, to about one part in ten million."""
    x = x.max(-87.0).min(87.0)
    shifted = x.fma(1 / math.log(2), ROUNDER)
    n = shifted - ROUNDER
    log2_high = 0.693359375  # Few enough bits that n times it is exact.
    rest = n.fma(log2_high - math.log(2), n.fma(-log2_high, x))
    series = rest.fma(1 / 720, 1 / 120)
    for coefficient in (1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series.fma(rest, coefficient)
    return series * ((shifted.reinterpret(I32) + 127) << 23).reinterpret(F32)


def _normalise(
    emit: Emitter, x: Floats, out: Floats, width: Value, weight: Floats, bias: Floats, eps: Value
) -> None:
    mean = emit.variable(0.0)
    with emit.when(bias.is_given()):
        mean.value = emit.reduce(width, x.load, Value.__add__) / width.to(F32)

    def centred(index: Value, lanes: int) -> Value:
        return x.load(index, lanes) - mean.value

    squares = emit.reduce(width, lambda *at: centred(*at) * centred(*at), Value.__add__)
    scale = 1.0 / (squares / width.to(F32) + eps).sqrt()
    for index, lanes in emit.sweep(width):
        y = emit.variable(centred(index, lanes) * scale * weight.load(index, lanes))
        with emit.when(bias.is_given()):
            y.value += bias.load(index, lanes)
        out[index] = y.value


def norm(
    emit: Emitter, task: Value, rows: Int, x: Floats, out: Floats, stride: Int, width: Int,
    weight: Floats, bias: Floats, eps: Float,
) -> None:  # fmt: skip
    for row in task_rows(emit, task, rows):
        _normalise(emit, x + row * stride, out + row * stride, width, weight, bias, eps)


def rotate(
    emit: Emitter, task: Value, rows: Int, rotation: Floats, x: Floats, stride: Int, heads: Int, size: Int,
    weight: Floats, bias: Floats, eps: Float,
) -> None:  # fmt: skip
    half = size // 2
    for row in task_rows(emit, task, rows):
        angles = rotation + row * size
        for index in emit.range(0, heads):
            head = x + (row * stride + index * size)
            with emit.when(weight.is_given()):
                _normalise(emit, head, head, size, weight, bias, eps)
            for at, lanes in emit.sweep(half):
                left, right = head.load(at, lanes), head.load(at + half, lanes)
                cos, sin = angles.load(at, lanes), angles.load(at + half, lanes)
                head[at] = left * cos - right * sin
                head[at + half] = right * cos + left * sin


def gated_silu(
    emit: Emitter, task: Value, rows: Int, fan: Int, x: Floats, stride: Int, width: Int
) -> None:  # fmt: skip
    for row in task_rows(emit, task, rows, fan):
        line = x + row * stride
        for index, lanes in emit.sweep(width):
            gate = line.load(index, lanes)
            line[index] = gate * line.load(index + width, lanes) / (exp(gate * -1.0) + 1.0)


def gelu_tanh(emit: Emitter, task: Value, rows: Int, x: Floats, stride: Int, width: Int) -> None:
    slope = -2 * math.sqrt(2 / math.pi)  # (1 + tanh u) / 2 is the sigmoid of 2u.
    for row in task_rows(emit, task, rows):
        line = x + row * stride
        for index, lanes in emit.sweep(width):
            value = line.load(index, lanes)
            line[index] = value / (exp((value * value).fma(0.044715 * slope, slope) * value) + 1.0)


def gelu_erf(emit: Emitter, task: Value, rows: Int, x: Floats, stride: Int, width: Int) -> None:
    for row in task_rows(emit, task, rows):
        line = x + row * stride
        for index, lanes in emit.sweep(width):
            value = line.load(index, lanes)
            # erfc by Abramowitz and Stegun's formula 7.1.26.
            t = 1.0 / abs(value).fma(0.3275911 / math.sqrt(2), 1.0)
            series = t.fma(1.061405429, -1.453152027)
            for coefficient in (1.421413741, -0.284496736, 0.254829592):
                series = series.fma(t, coefficient)
            tail = series * t * exp(value * value * -0.5) * 0.5
            line[index] = value.max(0.0) - abs(value) * tail


def source_row(emit: Emitter, source_rows: Ints, row: Value) -> Value:
    source = emit.variable(row)
    with emit.when(source_rows.is_given()):
        source.value = source_rows[row]
    return source.value


def quantize_rows(
    emit: Emitter, task: Value, rows: Int, fan: Int, source_rows: Ints, x: Floats, stride: Int, width: Int,
    rounded: Shorts, x_scales: Floats,
) -> None:  # fmt: skip
    """Scale each row to int16. Sixteen bits leave room for outliers that would swamp eight."""
    for row in task_rows(emit, task, rows, fan):
        line = x + source_row(emit, source_rows, row) * stride
        peak = emit.reduce(width, lambda *at, line=line: abs(line.load(*at)), Value.max).max(1e-30)
        x_scales[row] = peak / 32767.0
        factor = 32767.0 / peak
        for index, lanes in emit.sweep(width):
            nearest = line.load(index, lanes).fma(factor, ROUNDER)
            rounded[(index // GROUP * rows * fan + row) * GROUP + index % GROUP] = nearest.reinterpret(I32)
