"""Layers and their final norm, compiled in as few pieces as their user allows."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor

from antiphon.kernels.ops import Backend, Ops, Rows
from antiphon.kernels.paged import KvStore, Layout
from antiphon.kernels.weights import Norm
from antiphon.nn.layer import Layer

Pause = Callable[[int, Tensor], Tensor]  # Given how many layers have run and their output, the next input


class Stack:
    """Pauses after each count of layers in `pauses`. A store with one layer is shared by all in turn."""

    def __init__(
        self,
        layers: Sequence[Layer],
        norm: Norm | None,
        store: KvStore,
        backend: Backend,
        pauses: Collection[int],
    ) -> None:
        def piece(indices: range, is_last: bool, ops: Ops[Rows], x: Rows) -> Rows:
            for index in indices:
                x = layers[index].forward(ops, x, store, index % len(store.keys))
            return ops.norm(x, norm) if is_last and norm else x

        counts = [0, *sorted(set(pauses))]
        self._pieces = {
            stop: backend.compile(partial(piece, range(start, stop), False))
            for start, stop in pairwise(counts)
        }
        self._last = backend.compile(partial(piece, range(counts[-1], len(layers)), True))

    def __call__(self, x: Tensor, layout: Layout, pause: Pause = lambda _, x: x) -> Tensor:
        for count, piece in self._pieces.items():
            x = pause(count, piece(x, layout))
        return self._last(x, layout)
