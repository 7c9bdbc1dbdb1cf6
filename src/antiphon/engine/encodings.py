"""Runs an encoder a step at a time, so that no picture or recording keeps others waiting."""

import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic

from antiphon.engine.batcher import CallQueue, In, Out, Queued
from antiphon.engine.engine import Engine
from antiphon.engine.owner import Owner
from antiphon.kernels.paged import PAGE
from antiphon.kernels.weights import round_up
from antiphon.nn.encoder import SMALL_ROWS
from antiphon.nn.work import Work

_MAX_BATCH = 16  # Each item has launches of its own, however few its rows.
_ELDESTS_TURN = 8  # One step in so many, or small pictures could keep a large one out for ever


@dataclass(eq=False)
class _Batch(Generic[In, Out]):
    calls: list[Queued[In, Out]]
    rows: int
    work: Work[Sequence[Out]]
    next_share: float = 0.0

    def advance(self) -> Sequence[Out] | None:
        """One piece, and as many more as fit in the step. None if there are others still."""
        spent = self.next_share
        try:
            while True:
                self.next_share = next(self.work)
                spent += self.next_share
                if spent > 1:
                    return None
        except StopIteration as end:
            return end.value


class Encodings(CallQueue[In, Out]):
    """A call stays in the queue until its last step, so the engine treats it as a backlog.

    The urgent go first, then listeners, then whoever asks for least. They may overtake a batch under way.
    """

    def __init__(
        self,
        engine: Engine,
        name: str,
        encode: Callable[[list[In]], Work[Sequence[Out]]],
        rows: Callable[[In], int],
        batch_rows: int = 0,
    ) -> None:
        """A batch is one item, or several whose rows, in whole pages, add up to at most `batch_rows`."""
        super().__init__(batch_rows, lambda item: round_up(rows(item), PAGE), engine.wake)
        engine.add_queue(self, name)
        self._encode = encode
        self._batches: list[_Batch[In, Out]] = []
        self._suspects: set[Queued[In, Out]] = set()  # Their batch failed, so each is tried alone.
        self._steps = 0
        self._missed_turn: Queued[In, Out] | None = None  # It has the next room that comes free.

    def pending(self) -> list[Queued[In, Out]]:
        for batch in [each for each in self._batches if all(call.done.done() for call in each.calls)]:
            self._batches.remove(batch)
            batch.work.close()
        calls = super().pending()
        self._suspects.intersection_update(calls)
        return calls

    def step(self) -> bool:
        batch = self._choose()
        try:
            results = batch.advance()
            if results is None:
                return True
            for call, result in list(zip(batch.calls, results, strict=True)):
                call.answer(result)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # They hold the batch's activations.
            if len(batch.calls) == 1:
                batch.calls[0].done.set_exception(error)
            self._suspects.update(batch.calls)
        self._batches.remove(batch)
        return True

    def _choose(self) -> _Batch[In, Out]:
        ranked = self._ranked()
        begun = {call: batch for batch in self._batches for call in batch.calls}
        first, *others = (call for call in ranked if call in begun or self._has_room(call))
        if first in begun:
            return begun[first]
        calls = [first]
        if first not in self._suspects:
            calls += [call for call in others if call not in begun and call not in self._suspects]
        calls = self._one_batch(calls[:_MAX_BATCH])
        items = [call.item for call in calls]
        self._batches.append(_Batch(calls, sum(map(self._size, items)), self._encode(items)))
        return self._batches[-1]

    def _ranked(self) -> list[Queued[In, Out]]:
        calls, self._steps = self.pending(), self._steps + 1
        eldest = calls[0]
        if not self._steps % _ELDESTS_TURN or (eldest is self._missed_turn and self._has_room(eldest)):
            may_go = self._has_room(eldest) or any(eldest in batch.calls for batch in self._batches)
            self._missed_turn = None if may_go else eldest
            return calls
        asked, now = Counter[Owner](), time.monotonic()
        for call in calls:
            asked[call.owner] += self._size(call.item)
        ranks = {owner: (owner.urgency(), owner.deadline() >= now, rows) for owner, rows in asked.items()}
        return sorted(calls, key=lambda call: ranks[call.owner])

    def _has_room(self, call: Queued[In, Out]) -> bool:
        rows = [self._size(call.item), *(batch.rows for batch in self._batches)]
        return len(rows) == 1 or (len(rows) == 2 and min(rows) <= SMALL_ROWS)
