"""A mixture of experts in five launches, whose grids do not depend on what the router chooses.

A pair is a row and one of its chosen experts, numbered `row * top_k + rank`. Each pair's result has a
place of its own and nothing is added atomically, so the order of every sum is fixed.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from antiphon.kernels.gpu.matmul import tile_arguments, weight_tile
from antiphon.kernels.weights import Experts, Linear

_BLOCK = 1024
_FEW_PAIRS = 16  # The shortest matrix that tensor cores multiply


@triton.jit
def _route(
    logits: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
    COUNT_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, COUNT_BLOCK)
    scores = tl.load(logits + row * COUNT + expert, expert < COUNT, float("-inf")).to(tl.float32)
    weights = tl.exp(scores - tl.max(scores, 0))
    # Even a row of NaN must choose `TOP_K` experts that exist, since its choices become addresses.
    left = tl.where(expert < COUNT, tl.where(weights >= 0, weights, 0.0), -1.0)
    rank = tl.full([COUNT_BLOCK], TOP_K, tl.int32)
    for place in tl.static_range(TOP_K):
        is_best = expert == tl.argmax(left, 0)
        rank = tl.where(is_best, place, rank)
        left = tl.where(is_best, -1.0, left)
    if RENORMALISE:
        weights = tl.where(rank < TOP_K, weights, 0.0)
    tl.store(chosen + row * TOP_K + rank, expert, rank < TOP_K)
    tl.store(shares + row * TOP_K + rank, weights / tl.sum(weights, 0), rank < TOP_K)


@triton.jit(do_not_specialize=["pairs"])
def _sort(
    chosen: tl.tensor, order: tl.tensor, counts: tl.tensor, pairs: tl.int32, BLOCK: tl.constexpr
) -> None:
    """Lists one expert's pairs, after those of all the experts before it."""
    expert = tl.program_id(0)
    earlier = tl.full([BLOCK], 0, tl.int32)
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        earlier += (tl.load(chosen + pair, pair < pairs, expert) < expert).to(tl.int32)
    begin = tl.sum(earlier, 0)
    end = begin
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        is_mine = tl.load(chosen + pair, pair < pairs, -1) == expert
        tl.store(order + end + tl.cumsum(is_mine.to(tl.int32), 0) - 1, pair, is_mine)
        end += tl.sum(is_mine.to(tl.int32), 0)
    tl.store(counts + expert, end - begin)


@triton.jit
def _multiply(
    x: tl.tensor,
    y: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    COUNT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    GATED: tl.constexpr,
    COUNT_BLOCK: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Takes a tile of up to `PAIRS` of one expert's pairs, times `COLUMNS` of its outputs."""
    tile = tl.program_id(1)
    each = tl.arange(0, COUNT_BLOCK)
    sizes = tl.load(counts + each, each < COUNT, 0)
    tiles = (sizes + PAIRS - 1) // PAIRS
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    if expert >= COUNT:
        return
    place = (tile - tl.sum(tl.where(is_earlier, tiles, 0), 0)) * PAIRS + tl.arange(0, PAIRS)
    is_real = place < tl.load(counts + expert)
    pair = tl.load(order + tl.sum(tl.where(is_earlier, sizes, 0), 0) + place, is_real, 0).to(tl.int64)

    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    depth = tl.arange(0, DEPTH)
    rows = x + (pair // PAIRS_A_ROW * INPUTS)[:, None] + depth[None, :]
    which = expert.to(tl.int64)
    ALL: tl.constexpr = 2 * OUTPUTS if GATED else OUTPUTS
    result = tl.full([PAIRS, COLUMNS], 0, tl.float32)
    up = tl.full([PAIRS, COLUMNS], 0, tl.float32)
    for start in range(0, INPUTS, DEPTH):
        a = tl.load(rows + start, is_real[:, None] & (depth < INPUTS - start)[None, :], 0.0)
        b = weight_tile(values, scales, which, column, start, INPUTS, ALL, GROUP, DEPTH)
        result = tl.dot(a, b.to(a.dtype), result, input_precision="ieee")
        if GATED:
            b = weight_tile(values, scales, which, column + OUTPUTS, start, INPUTS, ALL, GROUP, DEPTH)
            up = tl.dot(a, b.to(a.dtype), up, input_precision="ieee")
    if GATED:
        result *= tl.sigmoid(result) * up
    inside = is_real[:, None] & (column < OUTPUTS)[None, :]
    tl.store(y + pair[:, None] * OUTPUTS + column[None, :], result, inside)


@triton.jit
def _mix(
    results: tl.tensor,
    shares: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    total = tl.load(residual + row * WIDTH + column, inside).to(tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = row * TOP_K + rank
        total += tl.load(shares + pair) * tl.load(results + pair * WIDTH + column, inside).to(tl.float32)
    tl.store(y + row * WIDTH + column, total, inside)


def _grouped(x: Tensor, linear: Linear, order: Tensor, counts: Tensor, gated: bool) -> Tensor:
    """For each pair, its row of `x` times its expert's matrix."""
    assert linear.bias is None
    pairs, count, outputs = len(order), len(counts), linear.outputs // (2 if gated else 1)
    if pairs <= _FEW_PAIRS * count:
        # Bound by reading the weights: narrow tiles give every multiprocessor some to read.
        height, columns, depth = _FEW_PAIRS, 32, 256 // x.itemsize
    else:
        height, columns, depth = 128 // x.itemsize, 64, 128 // x.itemsize
    most_tiles = min(pairs, pairs // height + count)  # Only an expert's last tile is not full.
    y = x.new_empty(pairs, outputs)
    _multiply[triton.cdiv(outputs, columns), most_tiles](
        x,
        y,
        order,
        counts,
        **tile_arguments(linear),
        COUNT=count,
        OUTPUTS=outputs,
        PAIRS_A_ROW=pairs // len(x),
        GATED=gated,
        COUNT_BLOCK=triton.next_power_of_2(count),
        PAIRS=height,
        COLUMNS=columns,
        DEPTH=depth,
        num_stages=4,
    )
    return y


def by_tiles(x: Tensor, experts: Experts, order: Tensor, counts: Tensor) -> Tensor:
    hidden = _grouped(x, experts.gate_up, order, counts, gated=True)
    return _grouped(hidden, experts.down, order, counts, gated=False)


def mix_experts(x: Tensor, experts: Experts, residual: Tensor, multiply: Callable[..., Tensor]) -> Tensor:
    (rows, width), count, top_k = residual.shape, len(experts.router), experts.top_k
    pairs, logits = rows * top_k, functional.linear(x, experts.router)
    chosen, order, counts = (x.new_empty(size, dtype=torch.int32) for size in (pairs, pairs, count))
    shares, y = x.new_empty(pairs, dtype=torch.float32), torch.empty_like(residual)
    block = triton.next_power_of_2(count)
    _route[rows,](logits, chosen, shares, count, top_k, experts.renormalise, block, num_warps=1)
    _sort[count,](chosen, order, counts, pairs, _BLOCK)
    results = multiply(x, experts, order, counts)
    _mix[rows, triton.cdiv(width, _BLOCK)](results, shares, residual, y, width, top_k, _BLOCK)
    return y
