"""Products with int8 or int4 weights, which are widened a tile at a time. The layout is the CPU's."""

import triton
import triton.language as tl
from torch import Tensor

from antiphon.kernels.ops import MAX_REPLAYED_ROWS
from antiphon.kernels.weights import PANEL, SCALE_FLOOR, FloatLinear, Linear, PackedLinear

_PANEL = tl.constexpr(PANEL)
_SCALE_FLOOR = tl.constexpr(SCALE_FLOOR)
_TWO_TO_23 = tl.constexpr(
    0x4B000000
)  # As a float. Its low bits count in ones, which spares a slow conversion.


@triton.jit
def weight_tile(
    values: tl.tensor, scales: tl.tensor, expert: tl.tensor, column: tl.tensor, start: tl.tensor,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """(DEPTH, columns) of an expert's matrix from input `start`, with zeros past its edges."""
    if scales is None:
        depth = start + tl.arange(0, DEPTH)[:, None]
        at = expert * OUTPUTS * INPUTS + (column[None, :] * INPUTS + depth)
        tile = tl.load(values + at, (depth < INPUTS) & (column < OUTPUTS)[None, :], 0.0)
    else:
        EACH: tl.constexpr = 8 if values.dtype.element_ty == tl.int32 else 2  # Inputs in a word
        GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
        WORDS: tl.constexpr = GROUPS * GROUP // 8 if EACH == 8 else (INPUTS + 7) // 8 * 4
        SPAN: tl.constexpr = GROUP if GROUP < DEPTH else DEPTH  # Inputs of the tile that share a scale
        # The axes are the column, the span, the word and the place in it. Each scale is loaded only once.
        panel = (expert * ((OUTPUTS + _PANEL - 1) // _PANEL) + column // _PANEL)[:, None, None]
        lane, inside = (column % _PANEL)[:, None, None], (column < OUTPUTS)[:, None, None]
        span = tl.arange(0, DEPTH // SPAN)[None, :, None]
        word = start // EACH + span * (SPAN // EACH) + tl.arange(0, SPAN // EACH)[None, None, :]
        words = tl.load(values + (panel * WORDS + word) * _PANEL + lane, inside & (word < WORDS), 0)
        words = words.to(tl.int32)[:, :, :, None]
        group = start // GROUP + span
        step = tl.load(scales + (panel * GROUPS + group) * _PANEL + lane, inside & (group < GROUPS), 0)
        place = tl.arange(0, EACH)[None, None, None, :]
        if EACH == 8:
            both = step.to(tl.int32)[:, :, :, None]
            codes, zero = words >> place % 4 * 8 + place // 4 * 4 & 15, both & 15
            scale = ((both >> 4 & 0xFFF) + _SCALE_FLOOR << 16).to(tl.float32, bitcast=True)
        else:
            codes, zero = (words >> place * 8 & 255) ^ 128, tl.full([1, 1, 1, 1], 128, tl.int32)
            scale = step[:, :, :, None]
        levels = (codes | _TWO_TO_23).to(tl.float32, bitcast=True)
        levels -= (zero | _TWO_TO_23).to(tl.float32, bitcast=True)
        tile = tl.trans(tl.reshape(levels * scale, [column.shape[0], DEPTH]))
    return tile


def tile_arguments(linear: Linear) -> dict[str, Tensor | int | None]:
    """What a kernel needs of a layer to call `weight_tile`."""
    if isinstance(linear, FloatLinear):
        return {"values": linear.weight, "scales": None, "INPUTS": linear.inputs, "GROUP": 0}
    assert isinstance(linear, PackedLinear)
    return {"values": linear.values, "scales": linear.scales, "INPUTS": linear.inputs, "GROUP": linear.group}


@triton.jit(do_not_specialize=["rows"])
def _linear(
    x: tl.tensor, y: tl.tensor, bias: tl.tensor, residual: tl.tensor, rows: tl.int32,
    values: tl.tensor, scales: tl.tensor, INPUTS: tl.constexpr, GROUP: tl.constexpr, OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    only = tl.full([], 0, tl.int64)
    result = tl.full([ROWS, COLUMNS], 0, tl.float32)
    for start in range(0, INPUTS, DEPTH):
        depth = start + tl.arange(0, DEPTH)[None, :]
        a = tl.load(x + row * INPUTS + depth, (row < rows) & (depth < INPUTS), 0.0)
        b = weight_tile(values, scales, only, column, start, INPUTS, OUTPUTS, GROUP, DEPTH)
        result = tl.dot(a, b.to(a.dtype), result, input_precision="ieee")
    at, inside = row * OUTPUTS + column[None, :], (row < rows) & (column < OUTPUTS)[None, :]
    if bias is not None:
        result += tl.load(bias + column, column < OUTPUTS)[None, :]
    if residual is not None:
        result += tl.load(residual + at, inside).to(tl.float32)
    tl.store(y + at, result, inside)


def linear(x: Tensor, linear: PackedLinear, residual: Tensor | None) -> Tensor:
    rows, y = len(x), x.new_empty(len(x), linear.outputs)
    if rows <= MAX_REPLAYED_ROWS:  # Bound by reading: narrow tiles give every multiprocessor some to read.
        height, columns, depth = 16, PANEL if linear.outputs <= 4096 else 32, 512 // x.itemsize
    else:
        height, columns, depth = 256 // x.itemsize, 64, 64
    _linear[triton.cdiv(rows, height), triton.cdiv(linear.outputs, columns)](
        x, y, linear.bias, residual, rows, **tile_arguments(linear),
        OUTPUTS=linear.outputs, ROWS=height, COLUMNS=columns, DEPTH=depth,
    )  # fmt: skip
    return y
