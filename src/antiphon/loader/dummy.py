"""Random weights in a configuration's shapes, for timing a model without its checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from antiphon.kernels.ops import Backend
from antiphon.protocol.errors import LoadError

Shapes = Mapping[str, Sequence[int]]


def _plain(name: str) -> tuple[str, ...]:
    """transformers nests a checkpoint's tensors in wrappers that its files do not have."""
    return tuple(part for part in name.split(".") if part not in ("model", "language_model"))


def shapes_of(kind: Callable[[Any], torch.nn.Module], config: Any, prefix: str = "") -> Shapes:
    with torch.device("meta"):
        return {prefix + name: tensor.shape for name, tensor in kind(config).state_dict().items()}


def _shapes_in_transformers(config: Any) -> Shapes:
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    if not kind:
        raise LoadError("--load-format dummy needs a config.json that names a known architecture.")
    return shapes_of(kind, config)


class RandomTensors:
    def __init__(self, config: Any, backend: Backend, shapes: Callable[[Any], Shapes] | None = None) -> None:
        """A family that transformers has no class for lists its own `shapes`."""
        listed = (shapes or _shapes_in_transformers)(config)
        self._shapes = {_plain(name): tuple(shape) for name, shape in listed.items()}
        self._random = torch.Generator(backend.device).manual_seed(0)

    def __contains__(self, name: str) -> bool:
        return _plain(name) in self._shapes

    def read(self, name: str) -> Tensor:
        shape = self._shapes[_plain(name)]
        drawn = shape[1:] if ".experts." in name and len(shape) == 3 else shape  # One expert stands for all.
        tensor = torch.empty(drawn, dtype=torch.bfloat16, device=self._random.device)
        if tensor.dim() == 1 and name.endswith("weight"):  # A norm's
            return tensor.fill_(1)
        return tensor.uniform_(-0.03, 0.03, generator=self._random).expand(shape)
