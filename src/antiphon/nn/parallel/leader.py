"""Rank 0's decoder, which has the others repeat whatever computes or changes the cache."""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from antiphon.kernels.cpu.backend import CpuBackend
from antiphon.kernels.ops import Backend
from antiphon.kernels.paged import Indices, Run
from antiphon.nn.checkpoint import Checkpoint
from antiphon.nn.decoder import DecoderWeights
from antiphon.nn.parallel.followers import Followers
from antiphon.nn.parallel.group import RankGroup
from antiphon.nn.parallel.shard import Shard


def _load_follower(
    layers: DecoderWeights, opener: Callable[[Backend], Checkpoint], make_backend: Callable[[], Backend],
    threads: int, size: int, rank: int,
) -> Shard:  # fmt: skip
    torch.set_num_threads(threads)
    backend = make_backend()
    shard = Shard(layers, opener(backend), RankGroup(rank, size))
    if isinstance(backend, CpuBackend):
        torch.set_num_threads(1)
    return shard


class Leader(Shard):
    """It alone holds the embeddings, the head and the tap."""

    def __init__(
        self, unread: DecoderWeights, checkpoint: Checkpoint, share: int, gpus: Sequence[int],
        make_backend: Callable[[], Backend],
    ) -> None:  # fmt: skip
        """Starts a follower for each of `gpus`, with a backend like ours. All ranks read at once."""
        size, opener = 1 + len(gpus), checkpoint.opener()
        layers = replace(unread, embeddings=unread.embeddings[:0].clone(), head=None, tap=None)
        with tempfile.TemporaryFile() as meeting:
            file = os.dup(meeting.fileno())  # NCCL goes on reading it.
        self.followers = Followers(gpus, file)
        self.followers.alongside(
            partial(_load_follower, layers, opener, make_backend, torch.get_num_threads(), size),
            partial(super().__init__, unread, opener(checkpoint.backend), RankGroup(0, size), share),
        )
        self._everywhere("join", file)

    def _everywhere(self, method: str, *arguments: object) -> list[Any]:
        ours = partial(getattr(Shard, method), self, *arguments)
        return self.followers.alongside(methodcaller(method, *arguments), ours)

    def attach(self, memory: Tensor) -> None:
        self.followers.alongside(methodcaller("allocate", len(memory)), partial(super().attach, memory))

    def forward(
        self, x: Tensor, positions: Indices, runs: Sequence[Run], first: Indices, stop: Indices,
        is_second_set: Indices | None = None,
    ) -> Tensor:  # fmt: skip
        # A copy, since a step that fails writes over it
        x = x.to(self.device, self._backend.dtype, copy=True, memory_format=torch.contiguous_format)
        layout = positions, runs, first, stop, is_second_set
        theirs = methodcaller("follow", tuple(x.shape), *layout)
        return self.followers.alongside(theirs, partial(super().forward, x, *layout))[0]

    def copy_page(self, source: int, target: int) -> None:
        self._everywhere("copy_page", source, target)

    def move(self, pages: Sequence[int], source: range, target: int) -> None:
        self._everywhere("move", pages, source, target)

    def turn(self, pages: Sequence[int], indices: range, distance: int) -> None:
        self._everywhere("turn", pages, indices, distance)

    def read_rows(self, pages: Sequence[int], count: int) -> tuple[Tensor, Tensor]:
        distinct = self._everywhere("read_rows", pages, count)[:: self._group.size // self._keys.count]
        keys, values = (torch.cat(parts, dim=2) for parts in zip(*distinct, strict=True))
        return keys, values

    def write_rows(self, pages: Sequence[int], keys: Tensor, values: Tensor) -> None:
        self._everywhere("write_rows", pages, keys, values)
