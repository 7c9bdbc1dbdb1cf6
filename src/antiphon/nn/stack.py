"""Layers and their final norm, compiled in as few pieces as their user allows."""

from collections.abc import Callable, Collection, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from antiphon.kernels.ops import Backend, Compiled, Network, Ops, Rows
from antiphon.kernels.paged import KvStore, Layout
from antiphon.kernels.weights import Norm
from antiphon.nn.layer import Layer

Pause = Callable[[int, Tensor], Tensor]  # Given how many layers have run and their output, the next input


def _compile_shard(layer: Layer, index: int, store: KvStore, backend: Backend) -> Compiled:
    """Each half of the layer gives one rank's term of a sum, so the residual is added afterwards, once."""
    total, zeros = layer.total, Norm(torch.zeros_like(layer.mlp_norm.weight), None, 1.0)
    assert total
    attend = backend.compile(lambda ops, x: layer.attend(ops, x, store, index, None))
    # The experts' kernels must add to something, and a norm with no gain gives them zeros on any backend.
    mix = backend.compile(lambda ops, x: layer.mix(ops, x, ops.norm(x, zeros)))

    def run(x: Tensor, layout: Layout | None = None) -> Tensor:
        x = x + total(attend(x, layout))
        return x + total(mix(x))

    return run


def compile_layers(
    layers: Sequence[Layer], indices: range, store: KvStore, backend: Backend, end: Network | None = None
) -> Compiled:
    """The layers at these indices, and then `end`."""

    def whole(ops: Ops[Rows], x: Rows) -> Rows:
        for index in indices:
            x = layers[index].forward(ops, x, store, index)
        return end(ops, x) if end else x

    if not any(layer.total for layer in layers):
        return backend.compile(whole)
    pieces = [_compile_shard(layers[index], index, store, backend) for index in indices]
    pieces += [backend.compile(end)] if end else []

    def in_pieces(x: Tensor, layout: Layout | None = None) -> Tensor:
        for piece in pieces:
            x = piece(x, layout)
        return x

    return in_pieces


class Stack:
    """Pauses after each count of layers in `pauses`."""

    def __init__(
        self, layers: Sequence[Layer], norm: Norm, store: KvStore, backend: Backend, pauses: Collection[int]
    ) -> None:
        counts = [0, *sorted(set(pauses))]
        self._pieces = {
            stop: compile_layers(layers, range(start, stop), store, backend)
            for start, stop in pairwise(counts)
        }
        rest = range(counts[-1], len(layers))
        self._last = compile_layers(layers, rest, store, backend, lambda ops, x: ops.norm(x, norm))

    def __call__(self, x: Tensor, layout: Layout, pause: Pause = lambda _, x: x) -> Tensor:
        for count, piece in self._pieces.items():
            x = pause(count, piece(x, layout))
        return self._last(x, layout)
