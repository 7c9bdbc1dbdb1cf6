"""The ranks' collectives: NCCL between GPUs, and gloo on a CPU."""

import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NoReturn

import torch
from torch import Tensor, distributed

_PATIENCE = timedelta(days=1)  # It is for the worker's watchdog to tell a hang from a slow step.


def give_up(cause: str) -> NoReturn:
    """Ranks that have lost one another cannot go on, so the supervisor must start them all again."""
    logging.getLogger(__name__).error("The tensor-parallel ranks are stopping: %s", cause)
    os._exit(1)


@contextmanager
def fatal() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        give_up(f"they could not reach one another ({type(error).__name__}: {error})")


class RankGroup:
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._owed: deque[int] = deque()

    def join(self, file: int, device: torch.device) -> None:
        """They meet through an open file that has no name, and listen on loopback only."""
        kind: Any = distributed.ProcessGroupNCCL if device.type == "cuda" else distributed.ProcessGroupGloo
        os.environ["NCCL_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        # Or NCCL would allocate at each algorithm's first use, when torch may hold all the memory.
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
        with fatal():
            store = distributed.FileStore(f"/dev/fd/{file}", self.size)
            self._ranks = kind(store, self.rank, self.size, timeout=_PATIENCE)
        self._sum(torch.zeros(1, device=device))  # NCCL takes its memory now, before the cache does.

    @contextmanager
    def step(self, x: Tensor, sums: Iterable[int]) -> Iterator[None]:
        """Fills `x` with rank 0's, for a step that calls `total` on these numbers of values.

        A rank that fails still joins every sum, with zeros, so that the next step finds all in line.
        """
        self._owed.extend(sums)
        with fatal():
            self._ranks.broadcast([x]).wait()
        try:
            yield
        finally:
            while self._owed:  # In memory that we have, since the failure may have been a lack of it
                with fatal():
                    self._sum(x.view(-1)[: self._owed.popleft()].zero_())

    def total(self, term: Tensor) -> Tensor:
        assert term.numel() == self._owed[0]
        self._owed.popleft()
        return self._sum(term.view(-1)).view_as(term)

    def _sum(self, term: Tensor) -> Tensor:
        with fatal():
            if term.is_cuda or self.size == 2:
                self._ranks.allreduce([term]).wait()
                return term
            # A ring's order of addition varies along the tensor, so a row would depend on its batch.
            terms = [torch.empty_like(term) for _ in range(self.size)]
            self._ranks.allgather([terms], [term]).wait()
            return sum(terms[1:], terms[0])
