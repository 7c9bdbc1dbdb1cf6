"""A stack of layers in which every row sees every other of its sequence."""

from collections.abc import Callable, Collection, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from antiphon.kernels.ops import Backend, Ops, Rows, private_store
from antiphon.kernels.paged import KvStore, Run, pages_for
from antiphon.kernels.unmasked import Unmasked
from antiphon.kernels.weights import Norm
from antiphon.nn.layer import GeluMlp, Layer
from antiphon.nn.work import Work, by_rows, mapped, products, step_products

SMALL_ROWS = 5120  # Two batches may be under way at once, if either has no more.


def encoder_parameters(layers: int, width: int, mlp_width: int) -> int:
    return layers * width * (4 * width + 2 * mlp_width)


def _layout(lengths: Sequence[int], page: int, rotation: Tensor | None, top: int, end: int) -> Unmasked:
    """Of the rows from `top` to `end`, of sequences that lie one after another from `page` on."""
    runs, stops, offset = [], [], 0
    for length in lengths:
        start, stop = max(top - offset, 0), min(end - offset, length)
        if start < stop:
            runs.append(Run(range(page, page + pages_for(length)), start, stop - start))
            stops.append(np.full(stop - start, length, np.int64))
        page, offset = page + pages_for(length), offset + length
    seen = np.concatenate(stops)
    return Unmasked(runs, np.zeros_like(seen), seen, None if rotation is None else rotation[top:end])


class _CutLayer:
    """A layer in halves, each of which is cut by rows if it is more than a step."""

    def __init__(self, layer: Layer, norm: Norm | None, store: KvStore, backend: Backend) -> None:
        attention, mlp = layer.attention, layer.mlp
        assert isinstance(mlp, GeluMlp)
        self._backend, self._queries = backend, attention.output.inputs
        self._costs = products(attention.qkv), products(attention.output), products(mlp.up, mlp.down)
        self.products = sum(self._costs)

        def recall(ops: Ops[Rows], both: Rows) -> Rows:
            attended = ops.attend(both, layer.heads.queries, store, 0)
            return ops.linear(attended, attention.output, ops.columns_from(both, self._queries))

        def mix(ops: Ops[Rows], x: Rows) -> Rows:
            x = layer.mix(ops, x, x)
            return ops.norm(x, norm) if norm else x

        self._attend = backend.compile(lambda ops, x: layer.attend(ops, x, store, 0, x))
        self._cache = backend.compile(lambda ops, x: layer.cache(ops, x, store, 0))
        self._recall, self._mix = backend.compile(recall), backend.compile(mix)

    def __call__(self, x: Tensor, keys: int, layout: Callable[[int, int], Unmasked]) -> Work[Tensor]:
        backend, (caching, recalling, mixing) = self._backend, self._costs
        recalling += 2 * keys * self._queries

        def beside_queries(rows: slice) -> Tensor:
            qkv = self._cache(x[rows], layout(rows.start, rows.stop))
            return torch.cat([qkv[:, : self._queries], x[rows]], dim=1)

        if (share := len(x) * (caching + recalling) / step_products(backend)) <= 1:
            yield share
            x = self._attend(x, layout(0, len(x)))
        else:  # Every key must be there before the first query.
            x = yield from by_rows(backend, beside_queries, len(x), caching)
            x = yield from by_rows(
                backend, lambda rows: self._recall(x[rows], layout(rows.start, rows.stop)), len(x), recalling
            )
        return (yield from mapped(backend, self._mix, x, mixing))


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
        heads, self._taps, self._most_pages = layers[0].heads, taps, pages_for(max_rows)
        self._pages = self._most_pages + pages_for(min(max_rows, SMALL_ROWS))
        self._free_ends = {0, 1}  # A batch keeps one layer's keys and values at one end of the store.
        store = private_store(backend, 1, self._pages, heads.keys, heads.size)
        self._layers = [
            _CutLayer(layer, norm if count == len(layers) else None, store, backend)
            for count, layer in enumerate(layers, 1)
        ]
        # A larger batch would be cut up again, and its first sequence would wait for its last.
        a_step = step_products(backend) // sum(layer.products for layer in self._layers)
        self.batch_rows = min(a_step, max_rows, SMALL_ROWS)

    def __call__(
        self, x: Tensor, lengths: Sequence[int] = (), rotation: Tensor | None = None
    ) -> Work[list[Tensor]]:
        """The states after each tapped count of layers, and last the output."""
        lengths, states = lengths or [len(x)], []
        pages = sum(map(pages_for, lengths))
        assert pages <= self._most_pages
        end = self._free_ends.pop()
        try:
            layout = cache(partial(_layout, lengths, end * (self._pages - pages), rotation))
            for count, layer in enumerate(self._layers, 1):
                x = yield from layer(x, max(lengths), layout)
                if count in self._taps:
                    states.append(x)
            return [*states, x]
        finally:
            self._free_ends.add(end)
