"""Token2wav's weights. They stay in float32 whatever the backend, as their makers run them."""

from collections.abc import Callable
from itertools import count, takewhile
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from antiphon.models.hub import explaining

_NORMED_NAMES = {
    "parametrizations.weight.original1": "parametrizations.weight.original0",
    "weight_v": "weight_g",
}


def unnormed(gain: Tensor, direction: Tensor) -> Tensor:
    """A weight that was stored under weight normalisation."""
    direction = direction.float()
    return direction * gain.float() / direction.flatten(1).norm(dim=1).view_as(gain)


class Weights(dict[str, Any]):
    """A tree of tensors. `weights / "a.b"` is a branch, and a branch with a weight can act as its layer."""

    @classmethod
    def load(cls, path: Path, device: torch.device) -> Self:
        with explaining(f"{path} could not be loaded"):
            stored = torch.load(path, "cpu", weights_only=True)
        root = cls()
        for name, tensor in stored.items():
            for direction, gain in _NORMED_NAMES.items():
                if name.endswith(direction):
                    stem = name.removesuffix(direction)
                    name, tensor = stem + "weight", unnormed(stored[stem + gain], tensor)
            *steps, leaf = name.removeprefix("generator.").split(".")
            branch = root
            for step in steps:
                branch = branch.setdefault(step, cls())
            branch[leaf] = tensor.detach().to(device, torch.float32)
        return root

    def __truediv__(self, path: str) -> "Weights":
        step, _, rest = path.partition(".")
        return self[step] / rest if rest else self[step]

    def each(self) -> list["Weights"]:
        return [self[name] for name in takewhile(self.__contains__, map(str, count()))]

    def linear(self, x: Tensor) -> Tensor:
        return functional.linear(x, self["weight"], self.get("bias"))

    def norm(self, x: Tensor, eps: float = 1e-5) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], self["weight"], self.get("bias"), eps)

    def convolve(
        self, x: Tensor, function: Callable[..., Tensor] = functional.conv1d, **options: Any
    ) -> Tensor:
        return function(x, self["weight"], self.get("bias"), **options)

    @property
    def kernel(self) -> int:
        return self["weight"].shape[-1]
