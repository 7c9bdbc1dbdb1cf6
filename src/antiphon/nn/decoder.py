"""The one decoder. Families differ in the layers and positions that they load into it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from antiphon.kernels.ops import Backend, Ops, Rows
from antiphon.kernels.paged import PAGE, Indices, KvStore, Layout, Run
from antiphon.kernels.twins import rotate_halves
from antiphon.kernels.weights import Linear, Norm
from antiphon.nn.layer import Layer
from antiphon.nn.rotary import Rotary


@dataclass(frozen=True, eq=False)
class DecoderWeights:
    embeddings: Tensor
    positions: Rotary | Tensor  # A tensor is a learned table, added to the input
    layers: Sequence[Layer]
    norm: Norm
    head: Linear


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
        self._forward = backend.compile(partial(_forward, weights, self.store))
        self._remember = backend.compile(partial(_remember, weights, self.store))
        self.logits = backend.compile(lambda ops, hidden: ops.linear(hidden, weights.head))

    def embed(self, tokens: Sequence[int]) -> Tensor:
        index = torch.tensor(tokens, dtype=torch.int64, device=self._backend.device)
        return self._weights.embeddings.index_select(0, index).to(self._backend.dtype)

    def forward(
        self, x: Tensor, positions: Indices, runs: Sequence[Run], first: Indices, stop: Indices
    ) -> Tensor:
        """Cache these rows' keys and values, and return their hidden states after the final norm."""
        index = torch.from_numpy(positions).to(x.device)
        table = self._weights.positions
        if isinstance(table, Rotary):
            return self._forward(x, Layout(runs, first, stop, table.table.index_select(0, index)))
        return self._forward(x + table.index_select(0, index), Layout(runs, first, stop))

    def remember(self, x: Tensor, runs: Sequence[Run]) -> None:
        """Cache an encoder's rows as keys and values for cross-attention."""
        unused = torch.zeros(len(x), dtype=torch.int64).numpy()
        self._remember(x, Layout(runs, unused, unused))

    def move(self, pages: Sequence[int], source: range, target: int) -> None:
        """Copy one sequence's cached rows at the `source` indices to index `target` onward."""
        old, new = self._locate(pages, source), self._locate(pages, range(target, target + len(source)))
        for cache in (self.store.keys, self.store.values):
            cache[:, new[0], :, new[1]] = cache[:, old[0], :, old[1]]

    def turn(self, pages: Sequence[int], indices: range, distance: int) -> None:
        """Rotate cached keys as if their positions had been `distance` later."""
        rotary = self._weights.positions
        assert isinstance(rotary, Rotary), "Only rotary positions can be shifted."
        page, offset = self._locate(pages, indices)
        rotation = rotary.rotation(torch.tensor(distance)).to(page.device)
        self.store.keys[:, page, :, offset] = rotate_halves(self.store.keys[:, page, :, offset], rotation)

    def _locate(self, pages: Sequence[int], indices: range) -> tuple[Tensor, Tensor]:
        index = torch.arange(indices.start, indices.stop, device=self._backend.device)
        return torch.tensor(pages, device=index.device)[index // PAGE], index % PAGE


def _forward(weights: DecoderWeights, store: KvStore, ops: Ops[Rows], x: Rows) -> Rows:
    for index, layer in enumerate(weights.layers):
        x = layer.forward(ops, x, store, index)
    return ops.norm(x, weights.norm)


def _remember(weights: DecoderWeights, store: KvStore, ops: Ops[Rows], x: Rows) -> Rows:
    for index, layer in enumerate(weights.layers):
        assert layer.cross, "This decoder has no cross-attention."
        ops.store(ops.linear(x, layer.cross.key_value), 0, store, index)
    return x
