"""Token2wav's files, as checkpoints."""

from pathlib import Path

import torch
from torch import Tensor

from antiphon.plugin import LoadError, explaining

_NORMED_NAMES = {
    "parametrizations.weight.original1": "parametrizations.weight.original0",
    "weight_v": "weight_g",
}


def unnormed(gain: Tensor, direction: Tensor) -> Tensor:
    """A weight that was stored under weight normalisation."""
    direction = direction.float()
    return direction * gain.float() / direction.flatten(1).norm(dim=1).view_as(gain)


class Pickled(dict[str, Tensor]):
    """A file of torch's, read for its tensors alone. A normalised weight appears as a plain one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with explaining(f"{path} could not be loaded"):
            stored = torch.load(path, "cpu", weights_only=True)
            for name, tensor in stored.items():
                for direction, gain in _NORMED_NAMES.items():
                    if name.endswith(direction):
                        stem = name.removesuffix(direction)
                        name, tensor = stem + "weight", unnormed(stored[stem + gain], tensor)
                self[name.removeprefix("generator.")] = tensor.detach()

    def read(self, name: str) -> Tensor:
        if name not in self:
            raise LoadError(f"{self._path} has no tensor named {name}.")
        return self[name]
