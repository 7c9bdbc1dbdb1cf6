"""Two sets of weights that share one attention. Each row uses one set throughout."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from antiphon.kernels.ops import Backend, Ops, Rows
from antiphon.kernels.paged import Indices, KvStore, Layout, Run
from antiphon.kernels.transfer import upload
from antiphon.kernels.weights import Norm
from antiphon.nn.layer import Layer


@dataclass(frozen=True, eq=False)
class WeightSet:
    layers: Sequence[Layer]
    norm: Norm


def _runs_of(runs: Sequence[Run], is_chosen: Indices) -> list[Run]:
    chosen, top = [], 0
    for run in runs:
        flags = is_chosen[top : top + run.rows]
        edges = [0, *(np.flatnonzero(np.diff(flags)) + 1).tolist(), run.rows]
        chosen += [Run(run.pages, run.start + low, high - low) for low, high in pairwise(edges) if flags[low]]
        top += run.rows
    return chosen


class PairedStack:
    """The sets take turns, and meet only in the cache, so no kernel needs to know of them.

    In each layer the first set's rows store their keys and values, the second set's rows run the
    layer, and then the first set's do. That projects the first set's rows twice: they are few.
    """

    def __init__(self, first: WeightSet, second: WeightSet, store: KvStore, backend: Backend) -> None:
        count = len(first.layers)

        def piece(weights: WeightSet, index: int, ops: Ops[Rows], x: Rows) -> Rows:
            if index >= 0:
                x = weights.layers[index].forward(ops, x, store, index)
            if index == count - 1:
                return ops.norm(x, weights.norm)
            if weights is first:
                first.layers[index + 1].cache(ops, x, store, index + 1)
            return x

        turns = [(0, -1), *((which, index) for index in range(count) for which in (1, 0))]
        self._pieces = [
            (which, backend.compile(partial(piece, (first, second)[which], index))) for which, index in turns
        ]

    def __call__(
        self, x: Tensor, runs: Sequence[Run], first: Indices, stop: Indices, rotation: Tensor, sets: Indices
    ) -> Tensor:
        rows, layouts, states = {}, {}, {}
        for which in np.unique(sets).tolist():
            index = np.flatnonzero(sets == which)
            rows[which] = upload(index, x.device)
            layouts[which] = Layout(
                _runs_of(runs, sets == which), first[index], stop[index], rotation[rows[which]]
            )
            states[which] = x[rows[which]]
        for which, piece in self._pieces:
            if which in states:
                states[which] = piece(states[which], layouts[which])
        output = torch.empty_like(x)
        for which, state in states.items():
            output[rows[which]] = state
        return output
