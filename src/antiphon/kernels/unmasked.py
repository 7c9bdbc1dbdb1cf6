"""Attention in which each query sees the whole of its sequence, as in an encoder."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from antiphon.kernels.paged import KvStore, Layout


class Unmasked(Layout):
    """Each run's pages are consecutive, and all its rows see from index 0 to one stop."""


def attend(
    x: Tensor, layout: Unmasked, heads: int, store: KvStore, layer: int, window: int, memory: bool
) -> Tensor:
    """By torch's own kernels, which read no pages, and so are given a copy of the keys and values."""
    assert not (window or memory)
    size, outputs, row = store.keys.shape[-1], [], 0
    for run in layout.runs:
        pages, stop = slice(run.pages[0], run.pages[-1] + 1), int(layout.stop[row])
        queries = x[row : row + run.rows, : heads * size].unflatten(1, (heads, size)).transpose(0, 1)
        keys, values = (
            cache[layer, pages].transpose(0, 1).flatten(1, 2)[None, :, :stop]
            for cache in (store.keys, store.values)
        )
        y = scaled_dot_product_attention(queries[None], keys, values, enable_gqa=heads != keys.shape[1])
        outputs.append(y[0].transpose(0, 1).flatten(1))
        row += run.rows
    return torch.cat(outputs)
