"""int4 weights times int8 activations, which have a scale for each block of inputs.

Sums within a block are exact integers and blocks are added in order, so batching changes nothing.
"""

from functools import reduce

from antiphon.kernels.llvm.bytewise import RECORD_BYTES, SCALE, SCALED_SUM, add_dot
from antiphon.kernels.llvm.emit import Emitter
from antiphon.kernels.llvm.matmul import ROW_BLOCK, finish, share_of
from antiphon.kernels.llvm.values import (
    F32,
    I8,
    I16,
    I32,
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
from antiphon.kernels.weights import BLOCK, PANEL, SCALE_FLOOR

_BLOCK_BYTES = BLOCK * PANEL // 2
_PREFETCH_BYTES = 4096


def _dot(emit: Emitter, codes: list[Value], record: Bytes) -> Value:
    """A block's sum for each column of a register. Each of `codes` holds four inputs of every column."""
    builder, target, lanes = emit.builder, emit.target, emit.target.register_lanes
    inputs = [record.load(at, 1, I32) for at in range(0, BLOCK, 4)]
    if target.has_byte_dot:
        total = constant(builder, I32, 0, lanes)
        for pair in zip(codes, inputs, strict=True):
            total = add_dot(emit, total, *pair)
        return total
    fours, words = [each.splat(lanes).reinterpret(I8, 4 * lanes) for each in inputs], vector(I32, lanes)
    # Sixteen products of at most 15 * 127 fit in 16 bits.
    if target.has("avx2"):
        by_bytes, by_shorts = {
            8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
            16: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
        }[lanes]
        products = (
            intrinsic(builder, by_bytes, vector(I16, 2 * lanes), left.raw, right.raw)
            for left, right in zip(codes, fours, strict=True)
        )
        ones = constant(builder, I16, 1, 2 * lanes)
        return intrinsic(builder, by_shorts, words, reduce(Value.__add__, products).raw, ones.raw)
    products = (left.to(I16) * right.to(I16) for left, right in zip(codes, fours, strict=True))
    sums = reduce(Value.__add__, products).to(I32)
    return reduce(Value.__add__, (sums.pick(range(at, 4 * lanes, 4)) for at in range(4)))


def _unpack(packed: Bytes, numbers: Shorts, column: int, lanes: int) -> tuple[list[Value], Value, Value]:
    """A block's codes for a register of columns, the negative of their zeros, and their scales."""
    words = (packed.load(at + 4 * column, lanes, I32) for at in range(0, _BLOCK_BYTES, 4 * PANEL))
    codes = [(each & 0x0F0F0F0F).reinterpret(I8, 4 * lanes) for word in words for each in (word, word >> 4)]
    both = numbers.load(column, lanes).to(I32)
    return codes, (both & 15).to(F32) * -1.0, (((both & 0xFFF0) << 12) + (SCALE_FLOOR << 16)).reinterpret(F32)


def matmul4(
    emit: Emitter, task: Value, rows: Int, fan: Int, expert_starts: Ints, chunks: Int,
    rounded: Bytes, blocks: Int, group_blocks: Int, weights: Bytes, scales: Shorts, panels: Int, bias: Floats,
    residual: Floats, residual_stride: Int, out: Floats, out_stride: Int,
) -> None:  # fmt: skip
    """A block of weights is unpacked into registers once, and the rows stream past it."""
    lanes, breadth = emit.target.register_lanes, emit.target.panels_abreast
    totals, groups = emit.scratch(Floats, ROW_BLOCK * breadth * PANEL), blocks.ceil_div(group_blocks)
    start, stop, earlier, own_panels = share_of(emit, task, rows, expert_starts, chunks, panels, breadth)

    def add_block(abreast: list[Value], group: Value, block: Value, top: Value, height: Value) -> None:
        places = [(earlier + panel) * groups for panel in abreast]
        packed = [weights + (place * group_blocks + block) * _BLOCK_BYTES for place in places]
        numbers = [scales + (place + group) * PANEL for place in places]
        for each, its_numbers in zip(packed, numbers, strict=True):
            (its_numbers + _PREFETCH_BYTES // 16).prefetch(is_near=False)
            for line in range(0, _BLOCK_BYTES, 64):
                (each + (_PREFETCH_BYTES + line)).prefetch(is_near=False)
        for column in range(0, PANEL, lanes):
            sides = [_unpack(*side, column, lanes) for side in zip(packed, numbers, strict=True)]
            for row in emit.range(0, height):
                record = rounded + (block * rows * fan + top + row) * RECORD_BYTES
                scale, whole = (record.load(place, 1, F32) for place in (SCALE, SCALED_SUM))
                centred = [
                    _dot(emit, codes, record).to(F32).fma(scale, offset * whole) for codes, offset, _ in sides
                ]
                for side, (*_, step) in enumerate(sides):
                    at = (row * breadth + side) * PANEL + column
                    totals[at] = centred[side].fma(step, totals.load(at, lanes))

    for abreast in own_panels:
        for top in emit.range(start, stop, ROW_BLOCK):
            height = (stop - top).min(ROW_BLOCK)
            for place in emit.range(0, height * (breadth * PANEL), PANEL):
                totals[place] = emit.number(0.0, PANEL)
            for group in emit.range(0, groups):
                for block in emit.range(group * group_blocks, ((group + 1) * group_blocks).min(blocks)):
                    add_block(abreast, group, block, top, height)
            for row in emit.range(0, height):
                for side, panel in enumerate(abreast):
                    y = totals.load((row * breadth + side) * PANEL)
                    y = finish(emit, y, bias, residual, panel * PANEL, (top + row) * residual_stride)
                    out[(top + row) * out_stride + panel * PANEL] = y
