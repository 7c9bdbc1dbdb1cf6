"""Paged keys and values, and where one step's rows sit in them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

PAGE = 16
Indices = NDArray[np.int64]


def pages_for(rows: int) -> int:
    return -(-rows // PAGE)


@dataclass(frozen=True, eq=False)
class KvStore:
    """Both tensors are shaped (layers, pages, heads, PAGE, head size); a backend picks the strides.

    All that belongs to one page lies together, so that decoders of any shape can share memory.
    """

    keys: Tensor
    values: Tensor
    states: Tensor | None = None  # (pages, PAGE, width): hidden states that a later stage reads

    def copy_page(self, source: int, target: int) -> None:
        self.keys[:, target] = self.keys[:, source]
        self.values[:, target] = self.values[:, source]
        if self.states is not None:
            self.states[target] = self.states[source]


@dataclass(slots=True)
class Run:
    """Consecutive rows of one sequence, which go to cache indices `start` onward."""

    pages: Sequence[int]
    start: int
    rows: int


def _slots(runs: Sequence[Run]) -> Indices:
    if all(run.rows == 1 for run in runs):
        return np.array([run.pages[run.start // PAGE] * PAGE + run.start % PAGE for run in runs], np.int64)
    parts = []
    for run in runs:
        pages = np.array(run.pages[run.start // PAGE : pages_for(run.start + run.rows)], np.int64)
        parts.append((pages[:, None] * PAGE + np.arange(PAGE)).ravel()[run.start % PAGE :][: run.rows])
    return np.concatenate(parts)


class Layout:
    """One step's rows: runs laid end to end.

    Row i attends to its sequence's cache indices from `first[i]` up to `stop[i]`. Indices below
    `first[i]` are its memory, which only cross-attention reads.
    """

    def __init__(self, runs: Sequence[Run], first: Indices, stop: Indices, rotation: Tensor | None = None):
        self.runs = runs
        self.first = first
        self.stop = stop
        self.rotation = rotation  # (rows, head size) float32: cosines, then sines
        self.slots = _slots(runs)
