"""A layout for trying a kernel by itself."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from torch import Tensor

from antiphon.kernels.paged import Run, pages_for
from antiphon.kernels.unmasked import Unmasked


def bidirectional(lengths: Sequence[int], rotation: Tensor | None = None) -> Unmasked:
    """Sequences that each see all of themselves, on pages from 0 up."""
    bounds = pairwise(accumulate(map(pages_for, lengths), initial=0))
    runs = [Run(range(*pages), 0, length) for pages, length in zip(bounds, lengths, strict=True)]
    stop = np.repeat(np.array(lengths, dtype=np.int64), lengths)
    return Unmasked(runs, np.zeros_like(stop), stop, rotation)
