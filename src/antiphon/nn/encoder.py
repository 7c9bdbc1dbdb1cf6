"""A stack of layers in which every row sees every other."""

from collections.abc import Sequence

from torch import Tensor

from antiphon.kernels.ops import Backend, Ops, Rows
from antiphon.kernels.paged import Layout, pages_for
from antiphon.kernels.weights import Norm
from antiphon.nn.layer import Layer


class Encoder:
    def __init__(self, layers: Sequence[Layer], norm: Norm, backend: Backend, max_rows: int) -> None:
        heads = layers[0].heads
        # Nothing is kept between calls, so all layers use the same pages in turn.
        scratch = backend.kv_store(1, pages_for(max_rows), heads.keys, heads.size)

        def network(ops: Ops[Rows], x: Rows) -> Rows:
            for layer in layers:
                x = layer.forward(ops, x, scratch, 0)
            return ops.norm(x, norm)

        self._max_rows = max_rows
        self._forward = backend.compile(network)

    def __call__(self, x: Tensor) -> Tensor:
        assert len(x) <= self._max_rows
        return self._forward(x, Layout.bidirectional(len(x)))
