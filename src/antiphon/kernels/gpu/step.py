"""A step's layout, as the kernels read it on the device."""

from array import array
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from antiphon.kernels.paged import Layout
from antiphon.kernels.transfer import upload

_TILE_ROWS = 64


@dataclass(frozen=True, eq=False)
class Step:
    """In a decode step, only the page table's length depends on anything but the count of rows."""

    slots: Tensor
    first: Tensor
    stop: Tensor
    tiles: Tensor  # Rows of one run each: the top row, how many, and where the run's pages begin in the table
    page_table: Tensor
    tile_rows: int  # In the tallest tile

    @classmethod
    def upload(cls, layout: Layout, device: torch.device, buffer: Tensor | None = None) -> "Step":
        """In a `buffer`, decode steps of equally many rows have their parts in the same places."""
        host, places, tile_rows = _packed(layout)
        packed = upload(host, device)
        if buffer is not None:
            buffer[: len(host)] = packed
            packed, places[-1] = buffer, slice(places[-1].start, None)
        slots, first, stop, flat_tiles, table = (packed[place] for place in places)
        return cls(slots, first, stop, flat_tiles.view(-1, 3), table, tile_rows)


def refill(buffer: Tensor, layout: Layout) -> None:
    """Give a step that was uploaded into `buffer` another layout of as many rows."""
    host, *_ = _packed(layout)
    buffer[: len(host)] = upload(host, buffer.device)


def _packed(layout: Layout) -> tuple[NDArray[np.int32], list[slice], int]:
    """A step's parts end to end, where each one is, and the rows of the tallest tile"""
    tiles: list[tuple[int, int, int]] = []
    page_table, row = array("i"), 0
    for run in layout.runs:
        end = row + run.rows
        for top in range(row, end, _TILE_ROWS):
            tiles.append((top, min(_TILE_ROWS, end - top), len(page_table)))
        page_table.fromlist([*run.pages])
        row = end
    tiles.reverse()  # Late rows see most, so they start first.
    flat_tiles = array("i", chain.from_iterable(tiles))
    parts: list[Any] = [layout.slots, layout.first, layout.stop, flat_tiles, page_table]
    # Triton compiles a kernel again for each pointer that is off a 16-byte boundary.
    starts = [0, *accumulate(len(part) + -len(part) % 4 for part in parts)]
    host = np.zeros(starts[-1], dtype=np.int32)
    places = [slice(start, start + len(part)) for start, part in zip(starts, parts, strict=False)]
    for place, part in zip(places, parts, strict=True):
        host[place] = part
    return host, places, max(flat_tiles[1::3])
