"""Moves and turns cached rows where they lie. A task is one head of one layer.

A stretch is rows that cross no page's edge: the slot where they are, the slot where they go, and how many.
"""

from antiphon.kernels.llvm.attention import as_cache
from antiphon.kernels.llvm.emit import Emitter
from antiphon.kernels.llvm.values import (
    F32,
    I32,
    LANES,
    Bytes,
    Floats,
    Int,
    Ints,
    Pointer,
    Value,
    lane_numbers,
)
from antiphon.kernels.paged import PAGE


def _head(emit: Emitter, keys: Bytes, task: Value, slot: Value, page_stride: Int, size: Int) -> Pointer:
    padded = size.ceil_div(LANES) * LANES
    return as_cache(emit, keys) + (slot // PAGE * page_stride + task * (size + padded) * PAGE)


def _lanes_of(emit: Emitter, slot: Value, count: Value) -> Value:
    lane = lane_numbers(emit.builder)
    return (lane >= (slot % PAGE).to(I32)) & (lane < (slot % PAGE + count).to(I32))


def move(
    emit: Emitter, task: Value, stretches: Ints, count: Int, keys: Bytes, page_stride: Int, size: Int
) -> None:
    padded = size.ceil_div(LANES) * LANES
    spare = emit.scratch(Floats, (padded + 2) * PAGE) + PAGE  # The two places may overlap.
    for index in emit.range(0, count):
        source, target, rows = (stretches[index * 3 + field] for field in range(3))
        old, new = (_head(emit, keys, task, slot, page_stride, size) for slot in (source, target))
        is_moved = _lanes_of(emit, target, rows)
        for at in emit.range(0, size * PAGE, PAGE):
            spare[at] = old.load(at).to(F32)
        for at in emit.range(0, size * PAGE, PAGE):
            new[at] = is_moved.select(spare.load(at + source % PAGE - target % PAGE), new.load(at).to(F32))
        for at in emit.range(0, rows * padded, LANES):
            spare[at] = old.load(size * PAGE + source % PAGE * padded + at).to(F32)
        for at in emit.range(0, rows * padded, LANES):
            new[size * PAGE + target % PAGE * padded + at] = spare.load(at)


def turn(
    emit: Emitter,
    task: Value,
    stretches: Ints,
    count: Int,
    keys: Bytes,
    page_stride: Int,
    size: Int,
    angles: Floats,
) -> None:
    """`angles` holds cosines, then sines."""
    half = size // 2
    for index in emit.range(0, count):
        slot = stretches[index * 3]
        page, is_turned = (
            _head(emit, keys, task, slot, page_stride, size),
            _lanes_of(emit, slot, stretches[index * 3 + 2]),
        )
        for at in emit.range(0, half):
            left, right = page.load(at * PAGE).to(F32), page.load((at + half) * PAGE).to(F32)
            cos, sin = angles[at], angles[half + at]
            page[at * PAGE] = is_turned.select(left * cos - right * sin, left)
            page[(at + half) * PAGE] = is_turned.select(right * cos + left * sin, right)
