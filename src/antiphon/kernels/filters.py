"""What vocoders and autoencoders are made of, in plain torch: for any device, and as a reference."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

Filter = Callable[[Tensor], Tensor]


@dataclass
class Filters:
    """Takes weights as stored. Activations are (batch, channels, time) or (1, channels, rows, columns)."""

    device: torch.device
    dtype: torch.dtype

    def _own(self, *weights: Tensor) -> list[Tensor]:
        return [each.to(self.device, self.dtype, copy=True) for each in weights]

    def convolution(
        self, weight: Tensor, bias: Tensor, stride: int = 1, padding: int = 0, dilation: int = 1
    ) -> Filter:
        weight, bias = self._own(weight, bias)
        convolve = functional.conv1d if weight.dim() == 3 else functional.conv2d
        return lambda x: convolve(x, weight, bias, stride, padding, dilation)

    def transposed(self, weight: Tensor, bias: Tensor, stride: int, padding: int) -> Filter:
        weight, bias = self._own(weight, bias)
        convolve = functional.conv_transpose1d if weight.dim() == 3 else functional.conv_transpose2d
        return lambda x: convolve(x, weight, bias, stride, padding)

    def snake(self, rate: Tensor, gain: Tensor) -> Filter:
        """x + gain * sin(rate * x) ** 2, with a rate and a gain for each channel."""
        rate, gain = self._own(rate[:, None], gain[:, None])
        return lambda x: x.addcmul((x * rate).sin_().square_(), gain)

    def group_norm(self, weight: Tensor, bias: Tensor, groups: int, eps: float, silu: bool) -> Filter:
        weight, bias = self._own(weight, bias)
        norm = partial(functional.group_norm, num_groups=groups, weight=weight, bias=bias, eps=eps)
        # With channels last, torch's group norm on a CPU loses three digits.
        return lambda x: functional.silu(norm(x.contiguous()), inplace=True) if silu else norm(x.contiguous())

    def joined(self, earlier: Tensor, later: Tensor) -> Tensor:
        return torch.cat([earlier, later], dim=2)
