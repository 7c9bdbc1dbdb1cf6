"""Kernels that take each row by itself. They compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from antiphon.kernels.weights import Norm

_COLUMNS = 1024


@triton.jit
def _norm(
    x: tl.tensor,
    y: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    if bias is not None:
        row = tl.where(inside, row - tl.sum(row, 0) / WIDTH, 0.0)
    row *= tl.rsqrt(tl.sum(row * row, 0) / WIDTH + eps)
    row *= tl.load(weight + column, inside).to(tl.float32)
    if bias is not None:
        row += tl.load(bias + column, inside).to(tl.float32)
    tl.store(y + at, row, inside)


def norm(x: Tensor, norm: Norm) -> Tensor:
    (rows, width), y = x.shape, torch.empty_like(x)
    _norm[rows,](x, y, norm.weight, norm.bias, norm.eps, width, triton.next_power_of_2(width))
    return y


@triton.jit
def _gated_silu(x: tl.tensor, y: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    gate = tl.load(x + row * 2 * WIDTH + column, inside).to(tl.float32)
    up = tl.load(x + row * 2 * WIDTH + WIDTH + column, inside).to(tl.float32)
    tl.store(y + row * WIDTH + column, gate * tl.sigmoid(gate) * up, inside)


def gated_silu(x: Tensor) -> Tensor:
    rows, width = len(x), x.shape[1] // 2
    y = x.new_empty(rows, width)
    _gated_silu[rows, triton.cdiv(width, _COLUMNS)](x, y, width, _COLUMNS)
    return y


@triton.jit
def _rotate(
    x: tl.tensor,
    rotation: tl.tensor,
    weight: tl.tensor,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    COLUMN: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, HEADS_BLOCK)[:, None]
    pair = tl.arange(0, HALF_BLOCK)[None, :]
    inside = (head < HEADS) & (pair < HALF)
    at = x + row * WIDTH + COLUMN + head * 2 * HALF + pair
    left = tl.load(at, inside, 0.0).to(tl.float32)
    right = tl.load(at + HALF, inside, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(left * left + right * right, 1) / (2 * HALF) + eps)[:, None]
        left *= scale * tl.load(weight + pair, pair < HALF).to(tl.float32)
        right *= scale * tl.load(weight + HALF + pair, pair < HALF).to(tl.float32)
    cos = tl.load(rotation + row * 2 * HALF + pair, pair < HALF)
    sin = tl.load(rotation + row * 2 * HALF + HALF + pair, pair < HALF)
    tl.debug_barrier()  # The thread that overwrites a value need not be the only one that reads it.
    tl.store(at, left * cos - right * sin, inside)
    tl.store(at + HALF, right * cos + left * sin, inside)


def rotate(x: Tensor, rotation: Tensor, column: int, heads: int, size: int, norm: Norm | None) -> Tensor:
    """In place. `norm` is an RMS norm."""
    (rows, width), half = x.shape, size // 2
    weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
    blocks = triton.next_power_of_2(heads), triton.next_power_of_2(half)
    _rotate[rows,](x, rotation, weight, eps, width, column, heads, half, *blocks)
    return x
