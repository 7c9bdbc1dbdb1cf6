"""Convolutions with half the multiplications, by Winograd's minimal filtering along one axis.

Four outputs of a filter with three or four taps are a product of polynomials, which six or seven values
decide. So weights and inputs are evaluated at as many points, multiplied there, and interpolated.
A longer filter is a sum of such filters, each a tile of four later.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from antiphon.kernels.cpu.strips import multiply, room, striped
from antiphon.kernels.llvm.convolution import mix
from antiphon.kernels.llvm.machine import Machine
from antiphon.kernels.llvm.recorder import run_once

_TILE = 4
_POINTS = (1, -1, 0, 2, -0.5, -2)  # And infinity
_BAND_VALUES = 2**18  # At each point, at once. A band then stays in the cache.


def pays(weight: Tensor, dilation: int) -> bool:
    """Narrow layers multiply too little. The widest have few rows, and their weights would double."""
    (outputs, inputs, taps, *across) = weight.shape
    return (
        taps >= 3
        and min(outputs, inputs) >= 16
        and outputs * inputs <= 2**20
        and not (across and dilation > 1)
    )


def _powers(points: int, count: int) -> Tensor:
    finite = torch.tensor(_POINTS[: points - 1], dtype=torch.float64)[:, None] ** torch.arange(count)
    return torch.cat([finite, torch.eye(count)[-1:]])


class Convolution:
    """A signal with a dilation is taken as a picture, with that many columns."""

    def __init__(self, machine: Machine, weight: Tensor, bias: Tensor, padding: int, dilation: int) -> None:
        self._machine, self._padding, self._dilation = machine, padding, dilation
        weight = weight.float().reshape(*weight.shape[:3], -1)
        self._height, self._width = weight.shape[2:]
        taps = min(self._height, _TILE)
        self._points, self._parts = _TILE + taps - 1, -(-self._height // taps)
        self._before = _powers(self._points, self._points).inverse().T.float().contiguous()
        self._after = _powers(self._points, _TILE).T.float().contiguous()
        parts = pad(weight, (0, 0, 0, -self._height % taps)).unflatten(2, (-1, taps))
        evaluated = torch.einsum("pt,oigtw->pogwi", _powers(self._points, taps).float(), parts)
        biases = torch.zeros(self._points, len(bias))
        biases[0] = bias  # What is found at 1 is added to every output.
        self._linear = striped(evaluated, biases)

    def __call__(self, x: Tensor) -> Tensor:
        """Channels are last."""
        padding, dilation, outputs = self._padding, self._dilation, self._linear.outputs
        length = x.shape[1] + 2 * padding - (self._height - 1) * dilation
        columns = x.shape[2] + 2 * padding - self._width + 1 if x.dim() == 4 else dilation
        if min(length, columns) < 1:
            raise ValueError(f"An input shaped {tuple(x.shape)} is shorter than its filter.")
        tiles, reach = -(-length // (_TILE * dilation)), _TILE * (self._parts - 1) + self._points - _TILE
        out = room(len(x), tiles * _TILE, columns, outputs)
        bands = -(-tiles * columns * max(outputs, x.shape[-1]) // _BAND_VALUES)
        for own, result in zip(x, out, strict=True):
            start = -padding
            for band in result.split(_TILE * -(-tiles // bands)):
                stop = start + (len(band) + reach) * dilation
                ends = (0, 0, *[padding] * 2 * (x.dim() - 3), -start, stop - len(own))  # Negative ones crop.
                self._fill(band, pad(own, ends).contiguous().view(len(band) + reach, -1, x.shape[-1]))
                start += len(band) * dilation
        return (out if x.dim() == 4 else out.flatten(1, 2))[:, :length]

    def _fill(self, out: Tensor, x: Tensor) -> None:
        tiles, columns = len(out) // _TILE, out.shape[1]
        evaluated = room(self._points, tiles + self._parts - 1, *x.shape[1:])
        self._mix(self._before, x.unfold(0, self._points, _TILE).movedim(-1, 0), evaluated)
        taps = torch.arange(self._parts) * evaluated.stride(1)
        products = multiply(self._machine, evaluated[:, :tiles, :columns, 0], taps, self._linear)
        self._mix(self._after, products, out.unflatten(0, (tiles, _TILE)).transpose(0, 1))

    def _mix(self, factors: Tensor, x: Tensor, out: Tensor) -> None:
        """Both are (rows, tiles, columns, channels)."""
        run_once(
            self._machine, mix, x.shape[1], width=x.shape[2] * x.shape[3], factors=factors, inputs=len(x),
            outputs=len(out), x=x, x_stride=x.stride(0), x_step=x.stride(1), out=out,
            out_stride=out.stride(0), out_step=out.stride(1),
        )  # fmt: skip
