"""Writes keys and values to their pages, and attends to them there."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from antiphon.kernels.gpu.step import Step
from antiphon.kernels.paged import PAGE, KvStore

_PAGE = tl.constexpr(PAGE)
_LOWEST = tl.constexpr(-1e30)  # A finite first peak, so that a query with no keys yet never sees inf - inf
_FEW_QUERIES = 16  # The shortest matrix that tensor cores multiply
_MAX_SPLITS = 16
_ENOUGH_PROGRAMS = 512  # A few for each multiprocessor of a large GPU
_SHORT_CACHE = 1024  # A store of so few slots cannot repay the launch that joins splits.
_SHORT_WINDOW = 128  # Nor can so narrow a window.


@triton.jit
def _store(
    x: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMN: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    index = tl.arange(0, BLOCK)
    inside = index < HEADS * SIZE
    source = x + row * WIDTH + COLUMN + index
    target = slot // _PAGE * PAGE_STRIDE + (index // SIZE * _PAGE + slot % _PAGE) * SIZE + index % SIZE
    tl.store(keys + target, tl.load(source, inside), inside)
    tl.store(values + target, tl.load(source + HEADS * SIZE, inside), inside)


def store(x: Tensor, step: Step, column: int, store: KvStore, layer: int) -> None:
    (rows, width), (_, _, heads, _, size) = x.shape, store.keys.shape
    keys, values, block = store.keys[layer], store.values[layer], triton.next_power_of_2(heads * size)
    _store[rows,](x, keys, values, step.slots, width, column, keys.stride(0), heads, size, block)


@triton.jit(do_not_specialize=["splits"])
def _attend(
    x: tl.tensor,
    y: tl.tensor,
    log_totals: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tiles: tl.tensor,
    page_table: tl.tensor,
    firsts: tl.tensor,
    stops: tl.tensor,
    splits: tl.int32,
    scale: tl.float32,
    WIDTH: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    MEMORY: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
) -> None:
    """Takes `QUERIES` of a tile's queries that share a key head, through one split of their keys."""
    tile = tiles + tl.program_id(0) // KV_HEADS * 3
    kv_head = tl.program_id(0) % KV_HEADS
    split = tl.program_id(2)
    count = tl.load(tile + 1) * GROUP
    if tl.program_id(1) * QUERIES >= count:
        return
    query = tl.program_id(1) * QUERIES + tl.arange(0, QUERIES)
    is_real = query < count
    query = tl.minimum(query, count - 1)  # Spare ones repeat the last, and so widen no range.
    row = (tl.load(tile) + query // GROUP).to(tl.int64)
    head = kv_head * GROUP + query % GROUP
    pages = page_table + tl.load(tile + 2)

    first = tl.load(firsts + row)
    stop = tl.load(stops + row)
    if MEMORY:
        stop = first
        first = first * 0
    elif WINDOW > 0:
        first = tl.maximum(first, stop - WINDOW)
    low = tl.min(first, 0)
    high = tl.max(stop, 0)
    if log_totals is not None:
        length = tl.cdiv(high - low, splits * KEYS) * KEYS
        low += split * length
        high = tl.minimum(high, low + length)

    column = tl.arange(0, SIZE_BLOCK)[None, :]
    q = tl.load(x + (row * WIDTH + head * SIZE)[:, None] + column, column < SIZE, 0.0)
    peak = tl.full([QUERIES], _LOWEST, tl.float32)
    total = tl.full([QUERIES], 0, tl.float32)
    mixed = tl.full([QUERIES, SIZE_BLOCK], 0, tl.float32)
    for start in range(low, high, KEYS):
        index = start + tl.arange(0, KEYS)
        page = tl.load(pages + index // _PAGE, index < high, 0).to(tl.int64)
        at = (page * PAGE_STRIDE + (kv_head * _PAGE + index % _PAGE) * SIZE)[:, None] + column
        # Unused slots are never read, since a weight of 0 would not cancel a NaN there.
        is_written = (index < high)[:, None] & (column < SIZE)
        scores = tl.dot(q, tl.trans(tl.load(keys + at, is_written, 0.0)), input_precision="ieee") * scale
        is_seen = (index[None, :] >= first[:, None]) & (index[None, :] < stop[:, None])
        scores = tl.where(is_seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        v = tl.load(values + at, is_written, 0.0)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)
    target = (row * KV_HEADS * GROUP + head) * splits + split
    tl.store(y + target[:, None] * SIZE + column, mixed / total[:, None], is_real[:, None] & (column < SIZE))
    if log_totals is not None:
        tl.store(log_totals + target, peak + tl.log2(total), is_real)


@triton.jit(do_not_specialize=["splits"])
def _join(
    parts: tl.tensor,
    log_totals: tl.tensor,
    y: tl.tensor,
    splits: tl.int32,
    SIZE: tl.constexpr,
    SPLITS_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
) -> None:
    """Averages one query's splits, each by its share of the softmax."""
    query = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, SPLITS_BLOCK)
    column = tl.arange(0, SIZE_BLOCK)
    at = query * splits + split
    logs = tl.load(log_totals + at, split < splits, float("-inf"))
    shares = tl.exp2(logs - tl.max(logs, 0))
    inside = (split < splits)[:, None] & (column < SIZE)[None, :]
    mixed = tl.load(parts + at[:, None] * SIZE + column[None, :], inside, 0.0)
    tl.store(y + query * SIZE + column, tl.sum(mixed * shares[:, None], 0) / tl.sum(shares, 0), column < SIZE)


def attend(
    x: Tensor, step: Step, heads: int, store: KvStore, layer: int, window: int, memory: bool
) -> Tensor:
    (rows, width), (_, pages, kv_heads, _, size) = x.shape, store.keys.shape
    group, programs = heads // kv_heads, len(step.tiles) * kv_heads
    size_block = max(16, triton.next_power_of_2(size))
    queries = keys = 128 // x.itemsize
    splits, warps = 1, 4
    if step.tile_rows * group <= _FEW_QUERIES:
        # Few queries would leave most of the GPU idle. The split ignores how long their sequences are,
        # so that a recorded launch stays right as they grow.
        queries = _FEW_QUERIES
        if pages * PAGE > _SHORT_CACHE and not 0 < window <= _SHORT_WINDOW:
            splits = min(_MAX_SPLITS, triton.cdiv(_ENOUGH_PROGRAMS, programs))
    elif size_block == 128 and group > 1:  # Four warps would have too many keys each for their registers.
        queries, warps = 2 * queries, 8
    elif size_block == 128:  # A tile has no more queries to give.
        keys //= 2
    y = x.new_empty(rows, heads * size)
    parts, log_totals = y, None
    if splits > 1:
        parts = x.new_empty(rows, heads, splits, size, dtype=torch.float32)
        log_totals = x.new_empty(rows, heads, splits, dtype=torch.float32)
    _attend[programs, triton.cdiv(step.tile_rows * group, queries), splits](
        x,
        parts,
        log_totals,
        store.keys[layer],
        store.values[layer],
        step.tiles,
        step.page_table,
        step.first,
        step.stop,
        splits,
        math.log2(math.e) / math.sqrt(size),
        WIDTH=width,
        PAGE_STRIDE=store.keys.stride(1),
        KV_HEADS=kv_heads,
        GROUP=group,
        SIZE=size,
        WINDOW=window,
        MEMORY=memory,
        QUERIES=queries,
        KEYS=keys,
        SIZE_BLOCK=size_block,
        num_stages=3 if size_block <= 128 else 1,
        num_warps=warps,
        maxnreg=255,  # Or ptxas may spill a few, to fit one more program on a multiprocessor.
    )
    if splits > 1:
        _join[rows * heads,](parts, log_totals, y, splits, size, _MAX_SPLITS, size_block)
    return y
