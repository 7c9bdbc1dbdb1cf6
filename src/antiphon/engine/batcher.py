"""Batches the calls to a network that keeps no cache."""

import asyncio
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Generic, TypeVar

from antiphon.engine.owner import Owner

In = TypeVar("In")
Out = TypeVar("Out")

_CALL_LEAD = 0.02  # A call usually finishes what a decoder began, so it wins a near tie.
_PATIENCE_SECONDS = 60.0  # Or a conversation that is always short of sound would keep all others out.


def run_together(
    items: list[In], run: Callable[[list[In]], None], fail: Callable[[In, Exception], None]
) -> None:
    """Or, if that fails, each alone: only the one at fault should fail, and each alone needs less memory."""
    try:
        return run(items)
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # They hold the batch's activations.
        if len(items) == 1:
            return fail(items[0], error)
    for item in items:
        run_together([item], run, fail)


@dataclass(eq=False)
class Queued(Generic[In, Out]):
    owner: Owner
    item: In
    deadline: float
    done: asyncio.Future[Out]
    made: float = field(default_factory=time.monotonic)

    def answer(self, result: Out) -> None:
        if not self.done.done():
            self.owner.steps += 1
            self.done.set_result(result)


class CallQueue(ABC, Generic[In, Out]):
    """Calls to a network that keeps no cache, such as an encoder or a vocoder."""

    def __init__(self, max_batch: int, size: Callable[[In], int], wake: Callable[[], None]) -> None:
        self._max_batch = max_batch
        self._size = size
        self._wake = wake
        self._calls: list[Queued[In, Out]] = []

    async def __call__(self, owner: Owner, item: In) -> Out:
        done = asyncio.get_running_loop().create_future()
        self._calls.append(Queued(owner, item, owner.deadline() - _CALL_LEAD, done))
        self._wake()
        return await done

    def pending(self) -> list[Queued[In, Out]]:
        self._calls = [call for call in self._calls if not call.done.done()]
        return self._calls

    @abstractmethod
    def step(self) -> bool: ...

    def _one_batch(self, calls: list[Queued[In, Out]]) -> list[Queued[In, Out]]:
        totals = accumulate(self._size(call.item) for call in calls)
        return calls[: max(1, sum(total <= self._max_batch for total in totals))]


class Batcher(CallQueue[In, Out]):
    """Answers a whole batch at each step."""

    def __init__(
        self,
        run: Callable[[list[In]], Sequence[Out]],
        max_batch: int,
        size: Callable[[In], int],
        wake: Callable[[], None],
    ) -> None:
        super().__init__(max_batch, size, wake)
        self._run = run
        self._is_eldests_turn = False

    def step(self) -> bool:
        eldest = min(self._calls, key=lambda call: call.made)
        has_starved = time.monotonic() - eldest.made > _PATIENCE_SECONDS
        # Only every other step, or an old backlog would keep all others out in its turn.
        self._is_eldests_turn = has_starved and not self._is_eldests_turn
        first = eldest if self._is_eldests_turn else None
        self._calls.sort(key=lambda call: (call is not first, call.owner.precedence(), call.deadline))
        batch = self._one_batch(self._calls)
        run_together(batch, self._answer, lambda call, error: call.done.set_exception(error))
        return True

    def _answer(self, calls: list[Queued[In, Out]]) -> None:
        for call, result in list(zip(calls, self._run([call.item for call in calls]), strict=True)):
            call.answer(result)
