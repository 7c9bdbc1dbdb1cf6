"""Rounds weights to 8 or 4 bits, and lays them out as the kernels read them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from antiphon.kernels.llvm.machine import machine_for
from antiphon.kernels.llvm.recorder import run_once
from antiphon.kernels.llvm.rounding import round_weights
from antiphon.kernels.llvm.target import CpuTarget
from antiphon.kernels.weights import (
    BLOCK,
    DEPTH_STEP,
    GROUP,
    PANEL,
    SCALE_FLOOR,
    PackedLinear,
    round_up,
)

Allocate = Callable[[int], Tensor]
_SLAB_VALUES = 2**21  # Keeps any float copy small.


@dataclass(frozen=True, eq=False)
class Int4Codes:
    """A matrix that is in four bits already: each weight is its code, less a zero, times a scale."""

    codes: Tensor  # (outputs, inputs), from 0 to 15
    zeros: Tensor  # (outputs, groups)
    scales: Tensor
    group: int  # BLOCK, or twice or four times that

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape


def side_by_side(parts: Sequence[Int4Codes | None]) -> Int4Codes | None:
    """None unless all are there, with one length of group."""
    given = [part for part in parts if part]
    if len(given) < len(parts) or len({part.group for part in given}) > 1:
        return None
    codes, zeros, scales = (
        torch.cat([getattr(part, name) for part in given]) for name in ("codes", "zeros", "scales")
    )
    return Int4Codes(codes, zeros, scales, given[0].group)


def bytes_a_weight(bits: int, group: int) -> float:
    return 1 + 4 / GROUP if bits == 8 else 0.5 + 2 / group


def blank(experts: int, outputs: int, inputs: int, bits: int, group: int, allocate: Allocate) -> PackedLinear:
    def room(count: int, dtype: torch.dtype) -> Tensor:
        shape = experts, round_up(outputs, PANEL) // PANEL, count, PANEL
        return allocate(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)

    group = GROUP if bits == 8 else group
    groups = round_up(inputs, group) // group
    if bits == 8:
        values, scales = room(round_up(inputs, DEPTH_STEP) // 2, torch.int16), room(groups, torch.float32)
    else:
        values, scales = room(groups * group // 8, torch.int32), room(groups, torch.int16)
    return PackedLinear(values, scales, None, outputs, inputs, group)


def with_bias(linear: PackedLinear, bias: Tensor | None) -> PackedLinear:
    if bias is not None:
        bias = pad(bias.to(linear.values.device, torch.float32), (0, -linear.outputs % PANEL))
    return replace(linear, bias=bias)


def _fill(linear: PackedLinear, expert: int, matrix: Tensor | Int4Codes) -> None:
    """On the host's cores whatever the device, so that all devices hold the same weights."""
    panels, words = linear.values.shape[1:3]
    targets = linear.values[expert], linear.scales[expert]
    values, scales = (each if each.is_cpu else torch.empty_like(each, device="cpu") for each in targets)
    source, are_codes = (matrix.codes, True) if isinstance(matrix, Int4Codes) else (matrix, False)
    if isinstance(matrix, Int4Codes):
        steps = matrix.scales.float().clamp(2**-27, 31).bfloat16().view(torch.int16)
        both = pad((steps - SCALE_FLOOR) << 4 | matrix.zeros.to(torch.int16), (0, 0, 0, -len(steps) % PANEL))
        scales.copy_(both.unflatten(0, (panels, PANEL)).transpose(1, 2))
    is_wide = source.dtype != torch.bfloat16 and not are_codes
    machine = machine_for(CpuTarget.host(), torch.get_num_threads())
    slab_panels = max(1, _SLAB_VALUES // (linear.inputs * PANEL))
    for start in range(0, panels, slab_panels):
        slab = source[start * PANEL : (start + slab_panels) * PANEL]
        slab = slab.to("cpu", torch.float32 if is_wide else torch.bfloat16)
        if any(padding := (0, -linear.inputs % PANEL, 0, -len(slab) % PANEL)):
            slab = pad(slab, padding)
        run_once(
            machine, round_weights, len(slab) // PANEL, source=slab.contiguous(), is_wide=is_wide,
            inputs=slab.shape[1], are_codes=are_codes, bits=linear.bits, group=linear.group,
            depth=words * (2 if linear.bits == 8 else 8), values=values[start:], scales=scales[start:],
        )  # fmt: skip
    for target, filled in zip(targets, (values, scales), strict=True):
        target.copy_(filled)


def pack(
    matrices: Iterable[Tensor | Int4Codes], count: int, bias: Tensor | None, allocate: Allocate,
    bits: int = 8, group: int = BLOCK,
) -> PackedLinear:  # fmt: skip
    """Takes `count` experts' matrices one at a time. All must be alike, and codes keep their own group."""
    linear, first = None, None
    for expert, matrix in enumerate(matrices):
        group = matrix.group if isinstance(matrix, Int4Codes) else group
        linear = linear or blank(count, matrix.shape[0], matrix.shape[1], bits, group, allocate)
        if matrix.shape != (linear.outputs, linear.inputs) or (bits == 4 and group != linear.group):
            raise ValueError("its experts are not all alike")
        if isinstance(matrix, Tensor) and isinstance(first, Tensor) and _is_same(matrix, first):
            linear.values[expert], linear.scales[expert] = linear.values[0], linear.scales[0]
        elif not linear.values.is_meta:
            _fill(linear, expert, matrix)
        first = first if expert else matrix
    assert linear
    return with_bias(linear, bias)


def _is_same(one: Tensor, other: Tensor) -> bool:
    """Random experts are views of one matrix, since drawing and rounding billions would take minutes."""
    return one.data_ptr() == other.data_ptr()
