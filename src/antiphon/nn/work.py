"""Work that can be paused, so that the engine may run it a step at a time."""

from collections.abc import Callable, Generator
from typing import TypeVar

from torch import Tensor

from antiphon.kernels.ops import Backend
from antiphon.kernels.weights import Linear

Item = TypeVar("Item")
Result = TypeVar("Result")
Work = Generator[float, None, Result]  # Before each piece, it yields the share of a step that this will take.

# Multiply-adds in a step. Two cores of a CPU take 30 to 100 ms for theirs, and an H100 should take about 10.
CPU_STEP, GPU_STEP = 2**33, 2**41


def step_products(backend: Backend) -> int:
    return GPU_STEP if backend.runs_behind else CPU_STEP


def products(*linears: Linear) -> int:
    """For one row."""
    return sum(each.inputs * each.outputs for each in linears)


def by_rows(backend: Backend, run: Callable[[slice], Tensor], count: int, cost: int) -> Work[Tensor]:
    """The results for `count` rows of `cost` multiply-adds each, in even pieces of at most a step."""
    step = step_products(backend)
    pieces = -(-count // max(1, step // cost))
    for index in range(pieces):
        rows = slice(count * index // pieces, count * (index + 1) // pieces)
        yield (rows.stop - rows.start) * cost / step
        piece = run(rows)
        if pieces == 1:
            return piece
        if not index:
            whole = piece.new_empty(count, *piece.shape[1:])
        whole[rows] = piece
    return whole


def mapped(backend: Backend, run: Callable[[Tensor], Tensor], x: Tensor, cost: int) -> Work[Tensor]:
    return by_rows(backend, lambda rows: run(x[rows]), len(x), cost)


def singly(encode: Callable[[Item], Work[Result]]) -> Callable[[list[Item]], Work[list[Result]]]:
    """An encoder of one item, for a queue whose batches hold no more."""

    def encode_batch(items: list[Item]) -> Work[list[Result]]:
        return [(yield from encode(*items))]

    return encode_batch


def finish(work: Work[Result]) -> Result:
    """With no pause."""
    try:
        while True:
            next(work)
    except StopIteration as end:
        return end.value
