"""Reads safetensors files into the backend's weights, one tensor at a time."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from antiphon.kernels.ops import Backend, Compiled
from antiphon.kernels.weights import Linear, Norm
from antiphon.types.errors import LoadError

_REOPEN_BYTES = 64 * 2**20  # What has been read stays resident for as long as its file is mapped.


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str) -> Tensor: ...


class Files:
    def __init__(self, paths: Sequence[Path], progress: Callable[[int], object] = int) -> None:
        self._progress = progress
        self._homes = {name: path for path in paths for name in self._open(path).keys()}  # noqa: SIM118

    def __contains__(self, name: str) -> bool:
        return name in self._homes

    def _open(self, path: Path) -> safe_open:
        try:
            self._file, self._path, self._bytes_read = safe_open(path, "pt"), path, 0
        except (SafetensorError, OSError) as error:
            raise LoadError(f"{path} is damaged or incomplete ({error}).") from error
        return self._file

    def read(self, name: str) -> Tensor:
        if name not in self._homes:
            raise LoadError(f"The checkpoint in {self._path.parent} has no tensor named {name}.")
        if self._homes[name] != self._path or self._bytes_read > _REOPEN_BYTES:
            self._open(self._homes[name])
        tensor = self._file.get_tensor(name)
        self._bytes_read += tensor.nbytes
        self._progress(tensor.nbytes)
        return tensor


class Checkpoint:
    """`checkpoint / "model" / "layers" / 0` is the same checkpoint, seen from that prefix."""

    def __init__(self, tensors: Tensors, backend: Backend) -> None:
        self.backend = backend
        self._tensors = tensors
        self._prefix = ""

    def __truediv__(self, name: str | int) -> "Checkpoint":
        view = copy.copy(self)
        view._prefix = f"{self._prefix}{name}."
        return view

    def on(self, backend: Backend) -> "Checkpoint":
        view = copy.copy(self)
        view.backend = backend
        return view

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._tensors

    def read(self, name: str) -> Tensor:
        """The tensor as stored, still backed by its file."""
        return self._tensors.read(self._prefix + name)

    def tensor(self, name: str) -> Tensor:
        return self.read(name).to(self.backend.device, self.backend.dtype, copy=True)

    def table(self, name: str) -> Tensor:
        """An embedding table. It is only looked up, so it is never widened to the activations' type."""
        table = self.read(f"{name}.weight")
        dtype = torch.float16 if self.backend.quantized and table.dtype == torch.float32 else table.dtype
        return table.to(self.backend.device, dtype, copy=True)

    def norm(self, name: str, eps: float) -> Norm:
        bias = self.tensor(f"{name}.bias") if f"{name}.bias" in self else None
        return Norm(self.tensor(f"{name}.weight"), bias, eps)

    def linear(self, *names: str) -> Linear:
        """The named layers side by side, as one. A convolution's window counts as its inputs."""
        weights = [self.read(f"{name}.weight").flatten(1) for name in names]
        bias = None
        if any(f"{name}.bias" in self for name in names):
            bias = torch.cat([
                self.read(f"{name}.bias") if f"{name}.bias" in self else weight.new_zeros(len(weight))
                for name, weight in zip(names, weights, strict=True)
            ])  # fmt: skip
        return self.backend.linear(torch.cat(weights) if len(weights) > 1 else weights[0], bias)

    def projection(self, name: str) -> Compiled:
        """A linear layer that runs by itself."""
        linear = self.linear(name)
        return self.backend.compile(lambda ops, x: ops.linear(x, linear))
