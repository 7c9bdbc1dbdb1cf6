"""Paged attention.

A page holds each head's keys as (head size, PAGE), then its values as (PAGE, padded head size). Both products
then add one term at a time into lanes, in an order set by cache indices alone, so a query's result does
not depend on which others share its tile. Each segment of keys is summed afresh and then merged, so
neither does it depend on how many threads share its segments.
"""

from antiphon.kernels.llvm.emit import Emitter, Variable, fold
from antiphon.kernels.llvm.rowwise import task_rows
from antiphon.kernels.llvm.softmax import UNSEEN, Softmax, weight_of
from antiphon.kernels.llvm.values import (
    F32,
    I32,
    LANES,
    Bytes,
    Floats,
    Halves,
    Int,
    Ints,
    Pointer,
    Value,
    lane_numbers,
)
from antiphon.kernels.paged import PAGE

TILE_ROWS = 12
_BLOCK = 8 * PAGE  # Keys between two rescalings of the running softmax.
SEGMENT = 4 * _BLOCK
TILE_WORDS = 4  # First row, rows, where its pages start in the table, and its one segment, or -1 for all
_HEIGHTS = (1, 2, 3, 4, 6, 8, 12)  # Code is unrolled for these counts of queries.
_LINE = 32  # Halves in a cache line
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


def _add_products(sums: list[list[Variable]], factors: Floats, stride: int, vectors: list[Pointer]) -> None:
    """Each query's factor times each vector. In this order, only one factor takes a register."""
    loaded = [each.load(0).to(F32) for each in vectors]
    for slot, slot_sums in enumerate(sums):
        factor = factors[slot * stride]
        for total, each in zip(slot_sums, loaded, strict=True):
            total.value = each.fma(factor, total.value)


def attend(
    emit: Emitter, task: Value, tiles: Ints, page_table: Ints, first: Ints, stop: Ints,
    x: Floats, stride: Int, out: Floats, out_stride: Int, parts: Floats,
    keys: Bytes, values: Bytes, page_stride: Int,
    heads: Int, kv_heads: Int, size: Int, window: Int, memory: Int,
) -> None:  # fmt: skip
    """A task is one KV head for one tile."""
    most = emit.target.float_tile
    padded, group = size.ceil_div(LANES) * LANES, heads // kv_heads
    tile, kv_head = tiles + task // kv_heads * TILE_WORDS, task % kv_heads
    pages, head_offset, is_whole = page_table + tile[2], kv_head * (size + padded) * PAGE, tile[3] < 0
    queries, scores = emit.scratch(Floats, size * most), emit.scratch(Floats, most * _BLOCK)
    states, totals = (emit.scratch(Floats, (padded + Softmax.SPARE) * most) for _ in range(2))
    decays, lows, highs = emit.scratch(Floats, most), emit.scratch(Ints, most), emit.scratch(Ints, most)
    heights = [height for height in _HEIGHTS if height <= most]

    def page_of(cache: Bytes, index: Value) -> Pointer:
        return as_cache(emit, cache) + (pages[index // PAGE] * page_stride + head_offset)

    def breadth(count: int) -> int:
        """Vectors taken side by side. With few queries, each sum would otherwise wait for its last term."""
        return next((each for each in (4, 2) if each * count <= emit.target.float_sums), 1)

    def locate(query: Value) -> tuple[Value, Value]:
        return tile[0] + query // group, kv_head * group + query % group

    def begin(slot: Value, query: Value) -> None:
        row, head = locate(query)
        windowed = (window > 0).select(first[row].max(stop[row] - window), first[row])
        lows[slot] = (memory > 0).select(emit.number(0), windowed)
        highs[slot] = (memory > 0).select(first[row], stop[row])
        scale = 1.0 / size.to(F32).sqrt()
        for at in emit.range(0, size):
            queries[at * most + slot] = x[row * stride + head * size + at] * scale
        Softmax(emit, totals, slot, padded).clear()

    def score(count: int, block: Value, low: Value, high: Value) -> None:
        """Meanwhile, memory fetches the same pages' values."""
        span = breadth(count) * PAGE
        for start in emit.range(low // span * span, high, span):
            indices = [(start + at).max(low).min(high - 1) for at in range(0, span, PAGE)]
            sources = [(page_of(keys, index), page_of(values, index)) for index in indices]
            dots = [[emit.variable(0.0, LANES) for _ in sources] for _ in range(count)]
            for at in emit.range(0, size):
                for _, later in sources:
                    (later + at * PAGE).prefetch()
                _add_products(dots, queries + at * most, 1, [page + at * PAGE for page, _ in sources])
            for slot, slot_dots in enumerate(dots):
                for number, dot in enumerate(slot_dots):
                    scores[start - block + (slot * _BLOCK + number * PAGE)] = dot.value

    def soften(height: Value, block: Value) -> None:
        """Peaks first and weights after, so that no query's steps wait for each other."""
        for slot in emit.range(0, height):
            line, state = scores + slot * _BLOCK, Softmax(emit, states, slot, padded)
            with emit.when((lows[slot] - block).max(block + _BLOCK - highs[slot]) > 0):
                for at in emit.range(0, _BLOCK, LANES):
                    place = lane_numbers(emit.builder) + (block + at).to(I32)
                    seen = (place >= lows[slot].to(I32)) & (place < highs[slot].to(I32))
                    line[at] = seen.select(line.load(at), UNSEEN)
            top = fold(line.load(0, _BLOCK), Value.max).max(state.peak[0])
            decays[slot], state.peak[0] = weight_of(state.peak[0], top), top
        for slot in emit.range(0, height):
            line, state = scores + slot * _BLOCK, Softmax(emit, states, slot, padded)
            mass = emit.variable(state.mass.load(0) * decays[slot])
            for at in emit.range(0, _BLOCK, LANES):
                line[at] = weight = weight_of(line.load(at), state.peak[0])
                mass.value += weight
            state.mass[0] = mass.value

    def gather(count: int, block: Value, low: Value, high: Value, end: Value) -> None:
        """Meanwhile, memory fetches the next block's keys."""
        span, lines = (
            breadth(count) * LANES,
            [Softmax(emit, states, slot, padded).sums for slot in range(count)],
        )
        for left in emit.range(0, padded, span):
            columns = [(left + at).min(padded - LANES) for at in range(0, span, LANES)]
            sums = [
                [emit.variable(line.load(at) * decays[slot]) for at in columns]
                for slot, line in enumerate(lines)
            ]
            for start in emit.range(low // PAGE * PAGE, high, PAGE):
                page, later = page_of(values, start), page_of(keys, (start + _BLOCK).min(end - 1))
                for index in emit.range(start.max(low) - start, (high - start).min(PAGE)):
                    for at in columns[::2]:
                        (later + (index * padded + at)).prefetch()
                    vectors = [page + (index * padded + at) for at in columns]
                    _add_products(sums, scores + (start - block + index), _BLOCK, vectors)
            for line, line_sums in zip(lines, sums, strict=True):
                for at, total in zip(columns, line_sums, strict=True):
                    line[at] = total.value

    def add_segment(height: Value, lowest: Value, highest: Value, end: Value) -> None:
        for slot in emit.range(0, height):
            Softmax(emit, states, slot, padded).clear()
        for block in emit.range(lowest // _BLOCK * _BLOCK, highest, _BLOCK):
            low, high = block.max(lowest), (block + _BLOCK).min(highest)
            for count in emit.cases(height, heights):
                score(count, block, low, high)
            soften(height, block)
            for count in emit.cases(height, heights):
                gather(count, block, low, high, end)
        for slot in emit.range(0, height):
            Softmax(emit, totals, slot, padded).merge(Softmax(emit, states, slot, padded))

    # Six queries by four vectors is the fastest shape, but a decoding row's should share one reading.
    at_once = (tile[1] > 1).select(emit.number(min(most, 6)), most)
    for query in emit.range(0, tile[1] * group, at_once):
        real, height = (tile[1] * group - query).min(at_once), emit.number(most)
        for each in reversed(heights):
            height = (real > each).select(height, each)
        lowest, highest = emit.variable(2**62), emit.variable(0)
        for slot in emit.range(0, height):
            begin(slot, query + slot.min(real - 1))  # Spare ones repeat the last.
            lowest.value, highest.value = lowest.value.min(lows[slot]), highest.value.max(highs[slot])
        low = lowest.value.max(tile[3] * SEGMENT)
        high = is_whole.select(highest.value, highest.value.min((tile[3] + 1) * SEGMENT))
        with emit.when(tile[1].equals(1)):  # A decoding row's first pages have had nothing to fetch them.
            for start in emit.range(low // PAGE * PAGE, high.min(low + _BLOCK), PAGE):
                for at in emit.range(0, (size + padded) * PAGE, _LINE):
                    (page_of(keys, start) + at).prefetch(is_near=False)
        for start in emit.range((low < high).select(low // SEGMENT * SEGMENT, high), high, SEGMENT):
            add_segment(height, start.max(low), (start + SEGMENT).min(high), high)
        for slot in emit.range(0, real):
            (row, head), total = locate(query + slot), Softmax(emit, totals, slot, padded)
            with emit.when(is_whole):
                total.write(out + (row * out_stride + head * size), size)
            with emit.when(tile[3] >= 0):
                part = Softmax(emit, parts, task // kv_heads * heads + head, padded)
                part.clear()
                part.merge(total)
