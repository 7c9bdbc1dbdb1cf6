"""Batches the calls to a network that keeps no cache."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Generic, TypeVar

from antiphon.engine.owner import Owner

In = TypeVar("In")
Out = TypeVar("Out")

_CALL_LEAD = 0.02  # A call usually finishes what a decoder began, so it wins a near tie.
_PATIENCE_SECONDS = 60.0  # Or a conversation that is always short of sound would keep all others out.


@dataclass(eq=False)
class _Queued(Generic[In, Out]):
    owner: Owner
    item: In
    deadline: float
    done: asyncio.Future[Out]
    made: float = field(default_factory=time.monotonic)


class Batcher(Generic[In, Out]):
    """Queues calls to a network that keeps no cache, such as an encoder or a vocoder."""

    def __init__(
        self,
        run: Callable[[list[In]], Sequence[Out]],
        max_batch: int,
        size: Callable[[In], int],
        wake: Callable[[], None],
    ) -> None:
        self._run = run
        self._max_batch = max_batch
        self._size = size
        self._wake = wake
        self._calls: list[_Queued[In, Out]] = []
        self._is_eldests_turn = False

    async def __call__(self, owner: Owner, item: In) -> Out:
        done = asyncio.get_running_loop().create_future()
        call = _Queued[In, Out](owner, item, owner.deadline() - _CALL_LEAD, done)
        self._calls.append(call)
        self._wake()
        return await call.done

    def pending(self) -> list[_Queued[In, Out]]:
        self._calls = [call for call in self._calls if not call.done.done()]
        return self._calls

    def step(self) -> bool:
        eldest = min(self._calls, key=lambda call: call.made)
        has_starved = time.monotonic() - eldest.made > _PATIENCE_SECONDS
        # Only every other step, or an old backlog would keep all others out in its turn.
        self._is_eldests_turn = has_starved and not self._is_eldests_turn
        first = eldest if self._is_eldests_turn else None
        self._calls.sort(key=lambda call: (call is not first, call.owner.precedence(), call.deadline))
        totals = accumulate(self._size(call.item) for call in self._calls)
        self._answer(self._calls[: max(1, sum(total <= self._max_batch for total in totals))])
        return True

    def _answer(self, calls: list[_Queued[In, Out]]) -> None:
        try:
            answers = list(zip(calls, self._run([call.item for call in calls]), strict=True))
        except Exception as error:
            if len(calls) == 1:
                calls[0].done.set_exception(error)
            else:
                for call in calls:  # Only the item at fault should fail.
                    self._answer([call])
        else:
            for call, result in answers:
                call.owner.steps += 1
                call.done.set_result(result)
