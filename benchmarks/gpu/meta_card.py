"""torch's meta device standing in for a GPU: it computes nothing, and counts the memory that tensors take.

The GPU backend runs as it would, but that Triton's launches and replays do nothing, and reads give zeros.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from antiphon.loader import hardware
from antiphon.worker import loading

META = torch.device("meta")
_GRAIN = 512  # CUDA's allocator rounds up to this.
_aten = torch.ops.aten


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


class Card(TorchDispatchMode):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.held, self.peak = size, 0, 0
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._layouts: dict[Any, Any] = {}  # Of results. Most meta kernels are in Python, and slow.

    def __torch_dispatch__(self, operation: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if arguments and isinstance(first := arguments[0], Tensor) and first.is_meta:
            if operation is _aten._local_scalar_dense.default:
                return 0
            if operation is _aten._to_copy.default and options.get("device", META) != META:
                return torch.zeros(first.shape, dtype=options.get("dtype") or first.dtype)
        if operation.is_view:
            return operation(*arguments, **options)
        key = operation, _signature(arguments), _signature([*options.items()])
        if layout := self._layouts.get(key):
            result = torch.empty_strided(*layout[:2], dtype=layout[2], device=META)
        else:
            result = operation(*arguments, **options)
            if self._is_new(result) and not operation._schema.is_mutable:
                self._layouts[key] = result.shape, result.stride(), result.dtype
        for each in result if isinstance(result, list | tuple) else [result]:
            if self._is_new(each):
                size = -(-(storage := each.untyped_storage()).nbytes() // _GRAIN) * _GRAIN
                self._storages.add(storage)
                self.take(size)
                weakref.finalize(storage, self.take, -size)
        return result

    def _is_new(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.is_meta and value.untyped_storage() not in self._storages

    def take(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)


class _Recorder:
    """Its graphs keep the working memory of the largest."""

    def __init__(self, card: Card) -> None:
        self._card, self._pool = card, 0

    def record(self, run: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        card, peak = self._card, self._card.peak
        card.peak = card.held
        outputs = run()
        more = max(0, card.peak - card.held - self._pool)
        card.peak, self._pool = max(peak, card.peak), self._pool + more
        card.take(more)
        return outputs, lambda: None


class _AsOnCuda(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is scaled_dot_product_attention and arguments[0].is_meta:  # Fused, it keeps no scores.
            return arguments[0].new_empty(*arguments[0].shape[:-1], arguments[2].shape[-1])
        return function(*arguments, **options or {})


class _Generator(torch.Generator):
    """The meta device has none of its own."""

    def __new__(cls, device: Any = "cpu") -> "_Generator":
        made = super().__new__(cls)
        made.place = torch.device(device)
        return made

    device = property(lambda self: self.place)


@contextmanager
def meta_card(size: int) -> Iterator[Card]:
    """Models that are loaded meanwhile are put on it. `size` is what CUDA's context leaves."""
    import torch._dynamo  # noqa: F401  Meta kernels import it, and it must see the real generator.

    card, random_tensors = Card(size), loading.RandomTensors

    def uncounted(*arguments: Any) -> Any:
        """It learns the shapes from a whole model of meta tensors, which a GPU would never hold."""
        with _disable_current_modes():
            return random_tensors(*arguments)

    with ExitStack() as stack:
        for change in (
            patch.object(hardware, "_choose_device", lambda _: META),
            patch.object(hardware, "total_memory", lambda _: size),
            patch.object(hardware, "free_memory", lambda _: size - card.held),
            patch.object(loading, "RandomTensors", uncounted),
            patch.dict(loading._CHUNK_ROWS, meta=loading._CHUNK_ROWS["cuda"]),
            patch("antiphon.kernels.gpu.graphs.Recorder", lambda _: _Recorder(card)),
            patch("triton.runtime.jit.JITFunction.run", lambda *_, **__: None),
            patch("torch.Generator", _Generator),
            _AsOnCuda(),
            card,
        ):
            stack.enter_context(change)
        yield card
