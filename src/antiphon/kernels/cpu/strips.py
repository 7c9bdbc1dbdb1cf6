"""Lays float weights out for the convolution kernel, and calls it."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from antiphon.kernels.llvm.convolution import MOST_ROWS, STRIP, TILE_ROWS, convolve
from antiphon.kernels.llvm.machine import Machine
from antiphon.kernels.llvm.recorder import run_once
from antiphon.kernels.weights import StripedLinear, round_up


def room(*shape: int) -> Tensor:
    """Unset floats. NumPy asks for huge pages, where torch would take a fault for every 4 kB."""
    block = np.empty(math.prod(shape) + 16, np.float32)
    return torch.from_numpy(block[-block.ctypes.data % 64 // 4 :][: len(block) - 16]).view(shape)


def striped(weight: Tensor, bias: Tensor) -> StripedLinear:
    """From (sets, outputs, ..., inputs). Weights that came in bfloat16 stay so, and lose nothing by it."""
    (sets, outputs, *window), spare = weight.shape, -weight.shape[1] % STRIP
    dtype = torch.bfloat16 if weight.dtype == torch.bfloat16 else torch.float32
    values = torch.zeros(sets, (outputs + spare) // STRIP, *window, STRIP, dtype=dtype)
    for strip, part in zip(values.unbind(1), weight.split(STRIP, dim=1), strict=True):
        strip[..., : part.shape[1]] = part.movedim(1, -1)
    return StripedLinear(values.flatten(2, -2), pad(bias.float(), (0, spare)).flatten(), outputs)


def multiply(machine: Machine, windows: Tensor, taps: Tensor, linear: StripedLinear) -> Tensor:
    """`windows` is (sets, lines, rows), and each of its elements is the first of one row's inputs."""
    (sets, lines, line_rows), (set_stride, line_stride, stride) = windows.shape, windows.stride()
    out, count = room(sets, lines, line_rows, linear.outputs), lines * line_rows
    task_rows = round_up(-(-count // -(-count // MOST_ROWS)), TILE_ROWS)
    run_once(
        machine, convolve, sets * -(-count // task_rows) * linear.values.shape[1], count=count,
        task_rows=task_rows, x=windows, set_stride=set_stride, line_rows=line_rows, line_stride=line_stride,
        stride=stride, taps=taps, tap_count=len(taps), depth=linear.inputs // len(taps),
        weights=linear.values, itemsize=linear.values.itemsize, bias=linear.bias, out=out,
        outputs=linear.outputs,
    )  # fmt: skip
    return out
