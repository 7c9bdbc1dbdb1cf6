"""Weights in the forms that kernels read."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

PANEL = 16  # Output columns stored side by side: one vector of results.
GROUP = 128  # Inputs that share a scale.
DEPTH_STEP = 8  # Inputs that the innermost loop takes at once.
_SLAB_VALUES = 2**18  # Quantising in slabs keeps the float copy small.


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS norm, or layer norm if it has a bias."""

    weight: Tensor
    bias: Tensor | None
    eps: float


@dataclass(frozen=True, eq=False)
class FloatLinear:
    weight: Tensor  # (experts, outputs, inputs); a dense layer is one expert
    bias: Tensor | None

    @property
    def outputs(self) -> int:
        return self.weight.shape[1]

    @property
    def inputs(self) -> int:
        return self.weight.shape[2]

    def matrix(self, expert: int) -> Tensor:
        return self.weight[expert]


@dataclass(frozen=True, eq=False)
class Int8Linear:
    values: Tensor  # (experts, panels, inputs / 2, PANEL, 2), zero-padded
    scales: Tensor  # (experts, panels, groups, PANEL)
    bias: Tensor | None  # Padded to whole panels
    outputs: int
    inputs: int

    def matrix(self, expert: int) -> Tensor:
        values = self.values[expert].permute(0, 2, 1, 3).flatten(2).flatten(0, 1)
        scales = self.scales[expert].transpose(1, 2).flatten(0, 1).repeat_interleave(GROUP, dim=1)
        return values[: self.outputs, : self.inputs] * scales[: self.outputs, : self.inputs]


Linear = FloatLinear | Int8Linear


@dataclass(frozen=True, eq=False)
class Experts:
    """Gated MLPs, of which a softmax router picks `top_k` for each row."""

    router: Tensor  # (experts, inputs); never quantised, since a changed choice is a large error
    gate_up: Linear
    down: Linear
    top_k: int
    renormalise: bool


def quantize(weight: Tensor, bias: Tensor | None, allocate: Callable[[int], Tensor]) -> Int8Linear:
    """Pack (experts, outputs, inputs) weights into `allocate`d int8 memory."""
    experts, outputs, inputs = weight.shape
    panels, depth = round_up(outputs, PANEL) // PANEL, round_up(inputs, DEPTH_STEP)
    groups = round_up(depth, GROUP) // GROUP
    values = allocate(experts * panels * depth * PANEL).view(experts, panels, depth // 2, PANEL, 2)
    scales = (
        allocate(experts * panels * groups * PANEL * 4)
        .view(torch.float32)
        .view(experts, panels, groups, PANEL)
    )
    slab_panels = max(1, _SLAB_VALUES // (depth * PANEL))
    for expert in range(experts):
        for start in range(0, panels, slab_panels):
            stop = min(start + slab_panels, panels)
            slab = weight[expert, start * PANEL : stop * PANEL].to(values.device, torch.float32)
            slab = pad(slab, (0, groups * GROUP - inputs, 0, -len(slab) % PANEL))
            slab = slab.reshape(stop - start, PANEL, groups, GROUP)
            scale = slab.abs().amax(dim=3) / 127
            rounded = (slab / scale.clamp_min(1e-30)[..., None]).round_().to(torch.int8)
            pairs = rounded.view(torch.int16).flatten(2)[:, :, : depth // 2]
            values[expert, start:stop].view(torch.int16).squeeze(3).copy_(pairs.transpose(1, 2))
            scales[expert, start:stop] = scale.transpose(1, 2)
    if bias is not None:
        bias = pad(bias.to(values.device, torch.float32), (0, -outputs % PANEL))
    return Int8Linear(values, scales, bias, outputs, inputs)
