"""Paged attention.

A page holds each head's keys as (head size, PAGE), then its values as (PAGE, padded head size). Both products
then add one term at a time into lanes, in an order set by cache indices alone, so a query's result does
not depend on which others share its tile.
"""

from llvmlite import ir

from antiphon.kernels.cpu.emit import Emitter, fold
from antiphon.kernels.cpu.rowwise import exp, task_rows
from antiphon.kernels.cpu.values import F32, I32, LANES, Bytes, Floats, Halves, Int, Ints, Pointer, Value
from antiphon.kernels.paged import PAGE

TILE_ROWS = 12
_BLOCK = 8 * PAGE  # Keys between two rescalings of the running softmax.
_UNSEEN = -1e30
_HALF_MAX = 65504.0


def as_cache(emit: Emitter, memory: Bytes) -> Pointer:
    return (Halves if emit.target.converts_half else Floats)(emit.builder, memory.raw)


def store(
    emit: Emitter, task: Value, rows: Int, slots: Ints, x: Floats, stride: Int,
    keys: Bytes, values: Bytes, page_stride: Int, kv_heads: Int, size: Int,
) -> None:  # fmt: skip
    padded = size.ceil_div(LANES) * LANES
    for row in task_rows(emit, task, rows):
        page, offset = slots[row] // PAGE, slots[row] % PAGE
        for head in emit.range(0, kv_heads):
            key, value = x + (row * stride + head * size), x + (row * stride + (kv_heads + head) * size)
            place = page * page_stride + head * (size + padded) * PAGE
            page_keys = as_cache(emit, keys) + (place + offset)
            page_values = as_cache(emit, values) + (place + offset * padded)
            for at in emit.range(0, size):
                page_keys[at * PAGE] = key[at].min(_HALF_MAX).max(-_HALF_MAX)
            for at, lanes in emit.sweep(size):
                page_values[at] = value.load(at, lanes).min(_HALF_MAX).max(-_HALF_MAX)


def attend(
    emit: Emitter, task: Value, tiles: Ints, page_table: Ints, first: Ints, stop: Ints,
    x: Floats, stride: Int, out: Floats, out_stride: Int,
    keys: Bytes, values: Bytes, page_stride: Int,
    heads: Int, kv_heads: Int, size: Int, window: Int, memory: Int,
) -> None:  # fmt: skip
    """A task is one KV head for one tile: (first row, rows, where its pages start in the table)."""
    most = emit.target.float_tile
    padded, group = size.ceil_div(LANES) * LANES, heads // kv_heads
    tile, kv_head = tiles + task // kv_heads * 3, task % kv_heads
    pages, head_offset = page_table + tile[2], kv_head * (size + padded) * PAGE
    queries, scores = emit.scratch(Floats, size * most), emit.scratch(Floats, most * _BLOCK)
    sums, masses = emit.scratch(Floats, padded * most), emit.scratch(Floats, most * LANES)
    peaks, decays = emit.scratch(Floats, most), emit.scratch(Floats, most)
    lows, highs = emit.scratch(Ints, most), emit.scratch(Ints, most)
    lane_numbers = Value(emit.builder, ir.Constant(ir.VectorType(I32, LANES), list(range(LANES))))

    def page_keys(index: Value) -> Pointer:
        return as_cache(emit, keys) + (pages[index // PAGE] * page_stride + head_offset)

    def page_values(index: Value) -> Pointer:
        return as_cache(emit, values) + (pages[index // PAGE] * page_stride + head_offset)

    def locate(query: Value) -> tuple[Value, Value]:
        return tile[0] + query // group, (kv_head * group + query % group) * size

    def begin(slot: Value, query: Value) -> None:
        row, column = locate(query)
        windowed = (window > 0).select(first[row].max(stop[row] - window), first[row])
        lows[slot] = (memory > 0).select(emit.number(0), windowed)
        highs[slot] = (memory > 0).select(first[row], stop[row])
        scale = 1.0 / size.to(F32).sqrt()
        for at in emit.range(0, size):
            queries[at * most + slot] = x[row * stride + column + at] * scale
        for at in emit.range(0, padded, LANES):
            sums[slot * padded + at] = emit.number(0.0, LANES)
        masses[slot * LANES] = emit.number(0.0, LANES)
        peaks[slot] = _UNSEEN

    def score(count: int, block: Value, low: Value, high: Value, end: Value) -> None:
        for index in emit.range(low // PAGE * PAGE, high, PAGE):
            current, following, matching = (
                page_keys(index),
                page_keys((index + PAGE).min(end - 1)),
                page_values(index),
            )
            dots = [emit.variable(0.0, LANES) for _ in range(count)]
            for at in emit.range(0, size):
                if count <= 4:  # Few queries wait for memory; many hide it by themselves.
                    (following + at * PAGE).prefetch()
                    (matching + at * PAGE).prefetch()
                key = current.load(at * PAGE).to(F32)
                for slot, dot in enumerate(dots):
                    dot.value = key.fma(queries[at * most + slot], dot.value)
            for slot, dot in enumerate(dots):
                scores[index - block + slot * _BLOCK] = dot.value

    def soften(slot: Value, block: Value, low: Value, high: Value) -> None:
        line = scores + (slot * _BLOCK - block)
        peak = emit.variable(peaks[slot].splat(LANES))
        for index in emit.range(low // PAGE * PAGE, high, PAGE):
            place = lane_numbers + index.to(I32)
            seen = (place >= lows[slot].to(I32)) & (place < highs[slot].to(I32))
            line[index] = seen.select(line.load(index), _UNSEEN)
            peak.value = peak.value.max(line.load(index))
        top = fold(peak.value, Value.max)
        decays[slot], peaks[slot] = exp(peaks[slot] - top), top
        mass = emit.variable(masses.load(slot * LANES) * decays[slot])
        for index in emit.range(low // PAGE * PAGE, high, PAGE):
            raw = line.load(index)
            # The floor keeps later products clear of denormal numbers, which are slow.
            weight = (raw > (top - 60.0).max(_UNSEEN)).select(exp(raw - top), 0.0)
            line[index] = weight
            mass.value += weight
        masses[slot * LANES] = mass.value

    def gather(count: int, block: Value, low: Value, high: Value) -> None:
        for at in emit.range(0, padded, LANES):
            totals = [emit.variable(sums.load(padded * slot + at) * decays[slot]) for slot in range(count)]
            for start in emit.range(low // PAGE * PAGE, high, PAGE):
                page = page_values(start) + at
                for index in emit.range(start.max(low), (start + PAGE).min(high)):
                    value = page.load((index - start) * padded).to(F32)
                    for slot, total in enumerate(totals):
                        total.value = value.fma(scores[index - block + slot * _BLOCK], total.value)
            for slot, total in enumerate(totals):
                sums[padded * slot + at] = total.value

    def finish(slot: Value, query: Value) -> None:
        row, column = locate(query)
        mass = fold(masses.load(slot * LANES), Value.__add__)
        for at, lanes in emit.sweep(size):
            out[row * out_stride + column + at] = sums.load(slot * padded + at, lanes) / mass

    for query in emit.range(0, tile[1] * group, most):
        height = (tile[1] * group - query).min(most)
        lowest, highest = emit.variable(2**62), emit.variable(0)
        for slot in emit.range(0, height):
            begin(slot, query + slot)
            lowest.value, highest.value = lowest.value.min(lows[slot]), highest.value.max(highs[slot])
        for block in emit.range(lowest.value // _BLOCK * _BLOCK, highest.value, _BLOCK):
            low, high = block.max(lowest.value), (block + _BLOCK).min(highest.value)
            for count in emit.cases(height, most):
                score(count, block, low, high, highest.value)
            for slot in emit.range(0, height):
                soften(slot, block, low, high)
            for count in emit.cases(height, most):
                gather(count, block, low, high)
        for slot in emit.range(0, height):
            finish(slot, query + slot)
