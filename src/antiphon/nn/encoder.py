"""A stack of layers in which every row sees every other of its sequence."""

from collections.abc import Collection, Sequence

from torch import Tensor

from antiphon.kernels.ops import Backend, private_store
from antiphon.kernels.paged import pages_for
from antiphon.kernels.unmasked import Unmasked
from antiphon.kernels.weights import Norm
from antiphon.nn.layer import Layer
from antiphon.nn.stack import Stack


class Encoder:
    def __init__(
        self,
        layers: Sequence[Layer],
        norm: Norm | None,
        backend: Backend,
        max_rows: int,
        taps: Collection[int] = (),
    ) -> None:
        """`max_rows` counts each sequence of a batch as a whole number of pages."""
        heads, self._pages = layers[0].heads, pages_for(max_rows)
        scratch = private_store(backend, 1, self._pages, heads.keys, heads.size)
        self._stack = Stack(layers, norm, scratch, backend, taps)

    def __call__(
        self, x: Tensor, lengths: Sequence[int] = (), rotation: Tensor | None = None
    ) -> list[Tensor]:
        """The states after each tapped count of layers, and last the output."""
        lengths, states = lengths or [len(x)], []
        assert sum(map(pages_for, lengths)) <= self._pages

        def keep(_: int, state: Tensor) -> Tensor:
            states.append(state)
            return state

        output = self._stack(x, Unmasked.bidirectional(lengths, rotation), keep)
        return [*states, output]
