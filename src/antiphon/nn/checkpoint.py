"""Reads safetensors files into the backend's weights, one tensor at a time."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Protocol, cast

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from antiphon.kernels.ops import Backend, Compiled
from antiphon.kernels.packing import Int4Codes, pack, side_by_side, with_bias
from antiphon.kernels.weights import BLOCK, EXPERT_GROUP, Linear, Norm, PackedLinear
from antiphon.nn.cuts import WHOLE, Cut, Unread, cut_fused
from antiphon.nn.prequantised import MARKS, STACK_MARK, QuantisedMatrix, expand_stack, read_stored
from antiphon.nn.weight_cache import WeightCache
from antiphon.protocol.errors import LoadError

_REOPEN_BYTES = 64 * 2**20  # What has been read stays resident for as long as its file is mapped.


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str) -> Tensor: ...


class Files:
    def __init__(self, paths: Sequence[Path], progress: Callable[[int], object] = int) -> None:
        self.paths, self._progress = paths, progress
        self._homes = {name: path for path in paths for name in self._open(path).keys()}  # noqa: SIM118
        self.is_quantised = any(
            name.rpartition(".")[2] in MARKS or name.endswith(STACK_MARK) for name in self._homes
        )

    def __contains__(self, name: str) -> bool:
        return name in self._homes

    def __reduce__(self) -> tuple[Any, ...]:
        return Files, (self.paths,)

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


def _paired(names: Sequence[str], cuts: Sequence[Cut]) -> Iterator[tuple[str, Cut]]:
    return zip(names, cuts or [WHOLE] * len(names), strict=True)


class Checkpoint:
    """`checkpoint / "model" / "layers" / 0` is the same checkpoint, seen from that prefix."""

    def __init__(
        self, tensors: Tensors, backend: Backend, may_narrow: bool = True, is_split: bool = False
    ) -> None:
        """If it `is_split` among ranks, a narrowed view leaves linear layers unread, for `read_part`."""
        self.backend = backend
        self._tensors = tensors
        self.is_split, self._defers = is_split, False
        self._prefix = ""
        self._is_narrow, self._may_narrow = False, may_narrow
        files = tensors if isinstance(tensors, Files) else Files([])
        self._came_quantised = files.is_quantised
        self._cache = WeightCache.of(files.paths, backend.bits)

    def __truediv__(self, name: str | int) -> "Checkpoint":
        view = copy.copy(self)
        view._prefix = f"{self._prefix}{name}."
        return view

    def numbered(self, tensor: str) -> list["Checkpoint"]:
        """Its blocks 0, 1 and so on, for as long as they have this tensor."""
        blocks = (self / index for index in itertools.count())
        return list(itertools.takewhile(lambda block: tensor in block, blocks))

    def on(self, backend: Backend) -> "Checkpoint":
        view = copy.copy(self)
        view.backend = backend
        return view

    def narrowed(self) -> "Checkpoint":
        """A view whose linear layers take 4 bits under int4. All others keep 8."""
        view = copy.copy(self)
        view._is_narrow, view._defers = self._may_narrow, self.is_split
        return view

    def opener(self) -> Callable[[Backend], "Checkpoint"]:
        """Opens the same checkpoint, not split, in any process."""
        return partial(Checkpoint, self._tensors, may_narrow=self._may_narrow)

    def read_part(self, layer: Linear, *cuts: Cut) -> Linear:
        """Of an unread layer, with a cut for each of the matrices that lie side by side in it."""
        assert isinstance(layer, Unread), "Only layers from a narrowed view can be split."
        view = self.narrowed()
        view._prefix = layer.prefix
        return getattr(view, layer.method)(*layer.arguments, cuts=cuts)

    def _unread(self, method: str, *arguments: object) -> Linear:
        return cast(Linear, Unread(self._prefix, method, arguments))

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._tensors or self._is_quantised(name)

    def _is_quantised(self, name: str) -> bool:
        if not self._came_quantised:
            return False
        if not name.endswith("weight"):
            return self._prefix + name + STACK_MARK in self._tensors
        return any(self._prefix + name.removesuffix("weight") + mark in self._tensors for mark in MARKS)

    def _stored(self, name: str) -> QuantisedMatrix:
        layer = self._prefix + name.removesuffix("weight")
        parts = (*MARKS, "weight_zero_point", "weight_g_idx")
        present = [part for part in parts if layer + part in self._tensors]
        return read_stored(present, lambda part: self._tensors.read(layer + part))

    def read(self, name: str) -> Tensor:
        """The tensor as stored, still backed by its file. A quantised weight comes as float32."""
        whole = self._prefix + name
        if self._is_quantised(name):
            with self._explaining(name):
                if name.endswith("weight"):
                    return self._stored(name).weight()
                return torch.stack([*self._stack(name)[0]])
        tensor = self._tensors.read(whole)
        if tensor.itemsize == 1 and tensor.dtype != torch.bool:  # Without its scales it would be noise.
            raise LoadError(f"The checkpoint's {whole} is quantised in a layout that is not supported.")
        return tensor

    def _stack(self, name: str) -> tuple[Iterable[Tensor], int]:
        """The matrices of experts that share a tensor, and their count."""
        if not self._is_quantised(name):
            return (stack := self.read(name)), len(stack)
        values, scales = (self._tensors.read(self._prefix + name + end) for end in ("", STACK_MARK))
        return expand_stack(values, scales), len(values)

    @contextmanager
    def _explaining(self, name: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except (ValueError, IndexError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            raise LoadError(f"The checkpoint's {self._prefix}{name} cannot be used ({cause}).") from error

    def tensor(self, name: str) -> Tensor:
        return self.read(name).to(self.backend.device, self.backend.dtype, copy=True)

    def table(self, name: str, rows: list[int] | slice = slice(None)) -> Tensor:
        """An embedding table. It is only looked up, so it is never widened to the activations' type."""
        table = self.read(f"{name}.weight")[rows]
        dtype = torch.float16 if self.backend.quantized and table.dtype == torch.float32 else table.dtype
        return table.to(self.backend.device, dtype, copy=True)

    def norm(self, name: str, eps: float) -> Norm:
        bias = self.tensor(f"{name}.bias") if f"{name}.bias" in self else None
        return Norm(self.tensor(f"{name}.weight"), bias, eps)

    def linear(self, *names: str, cuts: Sequence[Cut] = ()) -> Linear:
        """The named layers side by side, as one. A convolution's window counts as its inputs."""
        if self._defers:
            return self._unread("linear", *names)
        bias = None
        if any(f"{name}.bias" in self for name in names):
            bias = torch.cat([
                cut.bias(
                    self.read(f"{name}.bias") if f"{name}.bias" in self
                    else torch.zeros_like(self.read(f"{name}.weight").flatten(1)[:, 0])
                )
                for name, cut in _paired(names, cuts)
            ])  # fmt: skip
        if not self.backend.quantized:
            return self.backend.linear(self._joined(names, cuts), bias)
        return with_bias(self._packed(f"{names[0]}.weight", [names], BLOCK, cuts), bias)

    def experts(self, count: int, *names: str, cuts: Sequence[Cut] = ()) -> Linear:
        """The named layers of each numbered expert, side by side."""
        if self._defers:
            return self._unread("experts", count, *names)
        layers = [[f"{index}.{name}" for name in names] for index in range(count)]
        if not self.backend.quantized:
            return self.backend.linear(torch.stack([self._joined(each, cuts) for each in layers]))
        return self._packed(f"{layers[0][0]}.weight", layers, EXPERT_GROUP, cuts)

    def stacked_experts(self, name: str, cuts: Sequence[Cut] = ()) -> Linear:
        """From one tensor of (experts, outputs, inputs)."""
        if self._defers:
            return self._unread("stacked_experts", name)
        if not self.backend.quantized:
            return self.backend.linear(cut_fused(cuts, self.read(name)))
        return self._packed(name, None, EXPERT_GROUP, cuts)

    def _joined(self, names: Sequence[str], cuts: Sequence[Cut]) -> Tensor:
        weights = [cut.matrix(self.read(f"{name}.weight").flatten(1)) for name, cut in _paired(names, cuts)]
        return torch.cat(weights) if len(weights) > 1 else weights[0]

    def _codes(self, names: Sequence[str], cuts: Sequence[Cut]) -> Int4Codes | None:
        weights = _paired([f"{name}.weight" for name in names], cuts)
        parts = [cut.codes(self._stored(name).codes()) for name, cut in weights if self._is_quantised(name)]
        return side_by_side(parts) if len(parts) == len(names) else None

    def _packed(
        self, name: str, layers: Sequence[Sequence[str]] | None, group: int, cuts: Sequence[Cut]
    ) -> PackedLinear:
        # Whoever quantised a checkpoint had a reason for each layer that they spared.
        is_spared = self._came_quantised and not self._is_quantised(name)
        bits = self.backend.bits if self._is_narrow and not is_spared else 8

        def make() -> PackedLinear:
            if layers is None:
                stack, count = self._stack(name)
                return pack(
                    map(partial(cut_fused, cuts), stack), count, None, self.backend.allocate, bits, group
                )
            matrices = (
                (bits == 4 and self._codes(each, cuts)) or self._joined(each, cuts) for each in layers
            )
            return pack(matrices, len(layers), None, self.backend.allocate, bits, group)

        with self._explaining(name):
            key = self._prefix, name, layers, bits, group, cuts
            return self._cache.fetch(key, self.backend.allocate, make) if self._cache else make()

    def projection(self, name: str) -> Compiled:
        """A linear layer that runs by itself."""
        linear = self.linear(name)
        return self.backend.compile(lambda ops, x: ops.linear(x, linear))
