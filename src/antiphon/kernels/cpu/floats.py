"""The CPU backend for networks that are not quantised: torch, with kernels for their products and filters."""

import math
from dataclasses import dataclass, field
from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad

from antiphon.kernels.cpu import winograd
from antiphon.kernels.cpu.strips import multiply, room, striped
from antiphon.kernels.filters import Filter, Filters
from antiphon.kernels.llvm import convolution
from antiphon.kernels.llvm.convolution import SWEPT_ROWS
from antiphon.kernels.llvm.emit import Kernel
from antiphon.kernels.llvm.machine import Machine
from antiphon.kernels.llvm.recorder import Argument, run_once
from antiphon.kernels.ops import Compiled, Network
from antiphon.kernels.paged import Layout
from antiphon.kernels.reference import TorchBackend, TorchOps
from antiphon.kernels.weights import Linear, StripedLinear

_ONE_TAP = torch.zeros(1, dtype=torch.int64)


def _channels_last(x: Tensor, channels: int, padding: int = 0) -> Tensor:
    if x.shape[1] != channels or x.dtype != torch.float32:  # The kernels would read past its end.
        raise ValueError(f"A filter of {channels} channels was given {x.dtype} shaped {tuple(x.shape)}.")
    x = x.movedim(1, -1)
    return (pad(x, (0, 0, *[padding] * 2 * (x.dim() - 2))) if padding else x).contiguous()


@dataclass
class CpuFilters(Filters):
    """Results have their channels last in memory, so one filter hands them to the next with no copy."""

    machine: Machine

    def convolution(
        self, weight: Tensor, bias: Tensor, stride: int = 1, padding: int = 0, dilation: int = 1
    ) -> Filter:
        channels, *sides = weight.shape[1:]
        if stride == 1 and winograd.pays(weight, dilation):
            convolve = winograd.Convolution(self.machine, weight, bias, padding, dilation)
            return lambda x: convolve(_channels_last(x, channels)).movedim(-1, 1)
        linear = striped(weight.movedim(1, -1)[None], bias[None])
        reaches = [range(0, side * dilation, dilation) for side in sides]
        if dilation == 1:  # A window's line is then one stretch of memory.
            reaches[-1] = range(1)
        places = torch.tensor([*product(*reaches)])

        def run(x: Tensor) -> Tensor:
            x = windows = _channels_last(x, channels, padding)
            for axis, side in enumerate(sides, 1):
                windows = windows.unfold(axis, (side - 1) * dilation + 1, stride)[..., 0]
            windows = windows[..., 0]
            taps, lines = places @ torch.tensor(x.stride()[1:-1]), windows.view(1, -1, windows.shape[-1])
            return multiply(self.machine, lines, taps, linear).view(*windows.shape, -1).movedim(-1, 1)

        return run

    def transposed(self, weight: Tensor, bias: Tensor, stride: int, padding: int) -> Filter:
        """A plain convolution gives all the outputs between two inputs, as further channels."""
        sides, axes = weight.shape[2:], range(weight.dim() - 2)
        [taps] = {-(-side // stride) for side in sides}
        weight = pad(weight, [end for side in sides[::-1] for end in (0, taps * stride - side)])
        phases = weight.reshape(*weight.shape[:2], *[taps, stride] * len(sides))
        phases = phases.permute(*(3 + 2 * axis for axis in axes), 1, 0, *(2 + 2 * axis for axis in axes))
        phases = phases.flatten(0, len(sides)).flip([2 + axis for axis in axes])
        skipped = min(padding // stride, taps - 1)  # Whole strides of the trimmed ends are never computed.
        convolve = self.convolution(phases, bias.repeat(stride ** len(sides)), padding=taps - 1 - skipped)
        start = padding - skipped * stride

        def run(x: Tensor) -> Tensor:
            y = convolve(x).movedim(1, -1).unflatten(-1, (stride, -1))
            if len(sides) == 2:
                y = y.transpose(2, 3).flatten(1, 2).unflatten(-1, (stride, -1))
            y = y.flatten(-3, -2)
            for axis, (size, side) in enumerate(zip(x.shape[2:], sides, strict=True), 1):
                y = y.narrow(axis, start, (size - 1) * stride + side - 2 * padding)
            return y.movedim(-1, 1)

        return run

    def _sweep(self, kernel: Kernel, x: Tensor, out: Tensor, **others: Argument) -> Tensor:
        count, width = math.prod(x.shape[:-1]), x.shape[-1]
        tasks = -(-count // SWEPT_ROWS)
        run_once(self.machine, kernel, tasks, count=count, width=width, x=x, out=out, **others)
        return out

    def snake(self, rate: Tensor, gain: Tensor) -> Filter:
        rate, gain = self._own(rate, gain.expand_as(rate))

        def run(x: Tensor) -> Tensor:
            x = _channels_last(x, len(rate))
            return self._sweep(convolution.snake, x, room(*x.shape), rate=rate, gain=gain).movedim(-1, 1)

        return run

    def group_norm(self, weight: Tensor, bias: Tensor, groups: int, eps: float, silu: bool) -> Filter:
        weight, bias = self._own(weight, bias.expand_as(weight))

        def run(x: Tensor) -> Tensor:
            [x] = _channels_last(x, len(weight))
            count = math.prod(x.shape[:-1])
            rows = (count - torch.arange(0, count, SWEPT_ROWS)).clamp_max(SWEPT_ROWS)[:, None, None]
            parts = self._sweep(
                convolution.moments, x, torch.empty(len(rows), 2, groups, len(weight) // groups)
            )
            means, squares = parts.double().unbind(1)
            average = partial(torch.sum, dim=(0, 2), keepdim=True)
            size = count * means.shape[2]
            mean = average(means * rows) / size
            variance = average(squares + rows * (means - mean).square()) / size
            mean, scale = (
                each.float().repeat_interleave(means.shape[2]) for each in (mean, (variance + eps).rsqrt())
            )
            out = room(*x.shape)
            self._sweep(convolution.rescale, x, out, mean=mean, scale=scale * weight, bias=bias, silu=silu)
            return out[None].movedim(-1, 1)

        return run

    def joined(self, earlier: Tensor, later: Tensor) -> Tensor:
        return torch.cat([earlier.mT, later.mT], dim=1).mT


@dataclass
class FloatOps(TorchOps):
    machine: Machine = field(kw_only=True)

    def linear(self, x: Tensor, linear: Linear, residual: Tensor | None = None, expert: int = 0) -> Tensor:
        assert isinstance(linear, StripedLinear)
        rows = _channels_last(x.reshape(-1, x.shape[-1]), linear.inputs)
        y = multiply(self.machine, rows[None, None, :, 0], _ONE_TAP, linear).view(*x.shape[:-1], -1)
        return y if residual is None else y.add_(residual)


class FloatBackend(TorchBackend):
    def __init__(self, machine: Machine) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self._machine = machine
        self.filters = CpuFilters(self.device, self.dtype, machine)

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return striped(weight[None], torch.zeros(1, len(weight)) if bias is None else bias[None])

    def compile(self, network: Network) -> Compiled:
        def run(x: Tensor, layout: Layout | None = None) -> Tensor:
            return network(FloatOps(self.device, layout, machine=self._machine), x.float())

        return run
