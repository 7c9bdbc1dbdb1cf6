"""The one decoder. Families differ in the layers and positions that they load into it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from antiphon.kernels.ops import Backend, Ops, Rows
from antiphon.kernels.paged import PAGE, Indices, KvStore, Layout, Run
from antiphon.kernels.twins import rotate_halves
from antiphon.kernels.weights import Linear, Norm
from antiphon.nn.layer import Layer
from antiphon.nn.rotary import Rotary
from antiphon.nn.stack import Stack


@dataclass(frozen=True, eq=False)
class DecoderWeights:
    embeddings: Tensor
    positions: Rotary | Tensor  # A tensor is a learned table, added to the input
    layers: Sequence[Layer]
    norm: Norm
    head: Linear | None
    additions: int = 0  # Input rows may be this many widths wider: the rest is added after the first layers.
    tap: int | None = None  # The states after this many layers are cached beside the keys and values.


class Decoder:
    """Weights joined to a store of `pages` cache pages."""

    def __init__(self, weights: DecoderWeights, backend: Backend, pages: int) -> None:
        self._weights = weights
        self._backend = backend
        self.vocabulary, self.width = weights.embeddings.shape
        positions, heads = weights.positions, weights.layers[0].heads
        self.max_positions = len(positions.table if isinstance(positions, Rotary) else positions)
        self.pages = pages
        self.store = backend.kv_store(len(weights.layers), pages, heads.keys, heads.size)
        self.input_widths = [self.width, self.width * (1 + weights.additions)]
        pauses = [*range(1, weights.additions + 1)]
        if weights.tap is not None:
            states = torch.empty(pages, PAGE, self.width, dtype=backend.dtype, device=backend.device)
            self.store, pauses = replace(self.store, states=states), [*pauses, weights.tap]
        self._stack = Stack(weights.layers, weights.norm, self.store, backend, pauses)
        self._remember = backend.compile(partial(_remember, weights, self.store))
        self.logits = backend.compile(lambda ops, x: ops.linear(x, weights.head) if weights.head else x)

    def embed(self, tokens: Sequence[int]) -> Tensor:
        index = torch.tensor(tokens, dtype=torch.int64, device=self._backend.device)
        return self._weights.embeddings.index_select(0, index).to(self._backend.dtype)

    def forward(
        self, x: Tensor, positions: Indices, runs: Sequence[Run], first: Indices, stop: Indices
    ) -> Tensor:
        """Cache these rows' keys and values, and return their hidden states after the final norm."""
        index = torch.from_numpy(positions).to(x.device)
        table, (x, *additions) = self._weights.positions, x.split(self.width, dim=1)
        if isinstance(table, Rotary):
            layout = Layout(runs, first, stop, table.look_up(index))
        else:
            x, layout = x + table.index_select(0, index), Layout(runs, first, stop)

        def pause(layers_run: int, x: Tensor) -> Tensor:
            if layers_run <= len(additions):
                x = x + additions[layers_run - 1]
            if layers_run == self._weights.tap and self.store.states is not None:
                self.store.states.flatten(0, 1)[torch.from_numpy(layout.slots)] = x
            return x

        return self._stack(x, layout, pause)

    def tapped(self, pages: Sequence[int], indices: Sequence[int]) -> Tensor:
        assert self.store.states is not None, "This decoder has no tap."
        return self.store.states[self._locate(pages, indices)]

    def remember(self, x: Tensor, runs: Sequence[Run]) -> None:
        """Cache an encoder's rows as keys and values for cross-attention."""
        unused = torch.zeros(len(x), dtype=torch.int64).numpy()
        self._remember(x, Layout(runs, unused, unused))

    def move(self, pages: Sequence[int], source: range, target: int) -> None:
        """Copy one sequence's cached rows at the `source` indices to index `target` onward."""
        old, new = self._locate(pages, source), self._locate(pages, range(target, target + len(source)))
        for cache in (self.store.keys, self.store.values):
            cache[:, new[0], :, new[1]] = cache[:, old[0], :, old[1]]
        if self.store.states is not None:
            self.store.states[new] = self.store.states[old]

    def turn(self, pages: Sequence[int], indices: range, distance: int) -> None:
        """Rotate cached keys as if their positions had been `distance` later."""
        rotary = self._weights.positions
        assert isinstance(rotary, Rotary), "Only rotary positions can be shifted."
        page, offset = self._locate(pages, indices)
        rotation = rotary.rotation(torch.tensor(distance)).to(page.device)
        self.store.keys[:, page, :, offset] = rotate_halves(self.store.keys[:, page, :, offset], rotation)

    def _locate(self, pages: Sequence[int], indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        index = torch.tensor(indices, dtype=torch.int64, device=self._backend.device)
        return torch.tensor(pages, device=index.device)[index // PAGE], index % PAGE


def _remember(weights: DecoderWeights, store: KvStore, ops: Ops[Rows], x: Rows) -> Rows:
    for index, layer in enumerate(weights.layers):
        assert layer.cross, "This decoder has no cross-attention."
        ops.store(ops.linear(x, layer.cross.key_value), 0, store, index)
    return x
