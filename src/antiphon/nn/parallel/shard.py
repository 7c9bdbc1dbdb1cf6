"""One rank's part of a decoder: some of each layer's heads, and a slice of its MLP or of every expert."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from antiphon.kernels.paged import Indices, Run
from antiphon.kernels.weights import BLOCK, Experts
from antiphon.nn.checkpoint import Checkpoint
from antiphon.nn.cuts import INPUTS, OUTPUTS, Cut
from antiphon.nn.decoder import Decoder, DecoderWeights
from antiphon.nn.layer import GatedMlp, GeluMlp, Heads, Layer
from antiphon.nn.paired import TURNS
from antiphon.nn.parallel.group import RankGroup, fatal

_Mlp = TypeVar("_Mlp", bound=GatedMlp | Experts)


def divides(heads: Heads, ranks: int) -> bool:
    return ranks <= heads.keys or (ranks % heads.keys == 0 and heads.queries % ranks == 0)


def _key_cut(heads: Heads, rank: int, ranks: int) -> Cut:
    """Where KV heads are fewer than ranks, neighbours hold copies of one."""
    count = min(heads.keys, ranks)
    return Cut(OUTPUTS, rank * count // ranks, count)


def heads_of_rank(heads: Heads, rank: int, ranks: int) -> Heads:
    """Whole KV heads, each with its queries, even if some ranks then have one more."""
    keys = len(_key_cut(heads, rank, ranks).span(heads.keys))
    return Heads(keys * heads.queries // max(heads.keys, ranks), keys, heads.size)


def _read_layer(layer: Layer, checkpoint: Checkpoint, group: RankGroup) -> Layer:
    read, heads = checkpoint.read_part, heads_of_rank(layer.heads, group.rank, group.size)
    queries = Cut(OUTPUTS, group.rank, group.size, grain=heads.queries // heads.keys * heads.size)
    keys = replace(_key_cut(layer.heads, group.rank, group.size), grain=heads.size)
    width = replace(queries, grain=BLOCK)  # So that published int4 weights can be kept as they are

    def narrow(mlp: _Mlp) -> _Mlp:
        gate_up, down = read(mlp.gate_up, width, width), read(mlp.down, replace(width, axis=INPUTS))
        return replace(mlp, gate_up=gate_up, down=down)

    attention, mlp = layer.attention, layer.mlp
    assert not (layer.cross or isinstance(mlp, GeluMlp)), "Only Llama-style layers can be split."
    qkv = read(attention.qkv, queries, keys, keys)
    output = read(attention.output, replace(queries, axis=INPUTS))
    return replace(
        layer,
        heads=heads,
        attention=replace(attention, qkv=qkv, output=output),
        mlp=narrow(mlp),
        shared=layer.shared and replace(layer.shared, mlp=narrow(layer.shared.mlp)),
        total=group.total,
    )


class Shard(Decoder):
    """Every rank has the same rows and the same pages, so each must be asked to do the same."""

    def __init__(
        self, unread: DecoderWeights, checkpoint: Checkpoint, group: RankGroup, share: int = 0
    ) -> None:
        def read(layers: Sequence[Layer]) -> list[Layer]:
            return [_read_layer(layer, checkpoint, group) for layer in layers]

        second_set = unread.second_set and replace(unread.second_set, layers=read(unread.second_set.layers))
        weights = replace(unread, layers=read(unread.layers), second_set=second_set)
        super().__init__(weights, checkpoint.backend, share)
        self._group, self._keys = group, _key_cut(unread.layers[0].heads, group.rank, group.size)
        self._decode = self._step  # Not as a graph, which would have to hold the collectives

    def join(self, file: int) -> None:
        self._group.join(file, self.device)

    def allocate(self, pages: int) -> None:
        self.attach(torch.empty(pages, self.page_bytes, dtype=torch.uint8, device=self.device))

    def follow(self, shape: Sequence[int], *arguments: Any) -> None:
        with fatal():  # Without it there is no joining the step.
            x = torch.empty(shape, dtype=self._backend.dtype, device=self.device)
        self.forward(x, *arguments)

    def forward(
        self, x: Tensor, positions: Indices, runs: Sequence[Run], first: Indices, stop: Indices,
        is_second_set: Indices | None = None,
    ) -> Tensor:  # fmt: skip
        second = 0 if is_second_set is None else int(np.count_nonzero(is_second_set))
        rows = len(x) - second, second
        sums = [rows[which] * self.width for which in TURNS if rows[which] for _ in ("attention", "mlp")]
        with self._group.step(x, sums * len(self._weights.layers)):
            return super().forward(x, positions, runs, first, stop, is_second_set)

    def write_rows(self, pages: Sequence[int], keys: Tensor, values: Tensor) -> None:
        """Given all ranks' heads."""
        super().write_rows(pages, self._keys.matrix(keys), self._keys.matrix(values))
