"""Who has the floor: feeds the model its units, one at a time, and makes responses of its turns."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import cast

import numpy as np

from antiphon.logs import explained
from antiphon.protocol.duplex import UNIT_SAMPLES, DuplexRequest, Reaction, Unit
from antiphon.protocol.errors import LimitExceeded
from antiphon.server.realtime.duplex.response import DuplexResponse
from antiphon.server.realtime.items import Item
from antiphon.server.realtime.outbox import error_event
from antiphon.server.realtime.output.responder import Responder
from antiphon.server.realtime.output.response import Order
from antiphon.server.realtime.session import Session

_SILENCE = Unit(np.zeros(UNIT_SAMPLES, np.float32), is_speech=False)
_LATENESS = 0.5  # Seconds past the time of the next piece of input, before silence stands in for it
_LONGEST_PIECE = 10  # Seconds. A longer one is a whole recording, and tells nothing of the client's pace.
_SILENT_UNITS = {True: 64, False: 8}  # In one response, with `auto_response` and without
_WAITING_BYTES = 32 * 2**20
_UNREAD_BYTES = 2**20


def _size(unit: Unit) -> int:
    return unit.samples.nbytes + sum(frame.nbytes for frame in unit.frames)


class Floor:
    def __init__(
        self,
        session: Session,
        responder: Responder,
        judge: Callable[[Unit], None],
        request: DuplexRequest,
        turns: int,
    ) -> None:
        """`turns` were taken before a failure, and the first of them answered the opening text."""
        self._session, self._responder = session, responder
        self._judge = judge  # Sees each unit as its time comes
        # A number asks for a turn, unless more than that have begun.
        self._waiting: deque[Unit | int] = deque()
        self._waiting_bytes, self.turns = 0, turns
        self._added, self._taken = asyncio.Event(), asyncio.Event()
        self._turn: DuplexResponse | None = None
        self._must_stop = False  # The model is in a turn that nobody is hearing.
        self._fed_at = self._input_due = 0.0
        self._reason = ""  # Why the last unit was made to listen
        self.task = session.spawn(self._converse(replace(request, opening="") if turns else request))

    async def add(self, units: list[Unit], piece_seconds: float | None) -> None:
        """Waits while the model is far behind.

        A live client's next piece comes once it is recorded. Without `piece_seconds`, no more is due.
        """
        self._waiting += units
        self._waiting_bytes += sum(map(_size, units))
        self._input_due = 0
        if piece_seconds is not None:
            period = piece_seconds if 1 < piece_seconds <= _LONGEST_PIECE else 1
            self._input_due = time.monotonic() + period + _LATENESS
        self._added.set()
        while self._waiting_bytes > _WAITING_BYTES and not self.task.done():
            self._taken.clear()
            await self._taken.wait()

    def ask(self) -> None:
        """Make the model speak once it has heard all that waits, unless it does so by itself."""
        if not self._responder.current and not (self._waiting and self._waiting[-1] == self.turns):
            self._waiting.append(self.turns)
            self._added.set()

    def withdraw(self) -> bool:
        """Undo `ask`. False if there was nothing to undo."""
        count = len(self._waiting)
        self._waiting = deque(each for each in self._waiting if isinstance(each, Unit))
        return len(self._waiting) < count

    async def _converse(self, request: DuplexRequest) -> None:
        session = self._session
        try:
            with session.service.admission.pacing(self._next_unit) as next_unit:
                async with aclosing(session.service.worker.run(request, next_unit=next_unit)) as events:
                    async for event in events:
                        if isinstance(event, Reaction):
                            session.service.metrics.count_unit(event, time.monotonic() - self._fed_at)
                            await self._show(event)
                        await session.outbox.room(_UNREAD_BYTES)
        except Exception as failure:
            session.service.metrics.count_unit(None, 0)
            session.outbox.add(error_event(error := explained(failure)))
            if self._turn:
                self._turn.fail(error)
            session.emit("session.closed", session_id=session.id, reason=error.code)
        finally:
            self._taken.set()

    async def _next_unit(self) -> Unit:
        unit = await self._arrival()
        self._notice_cancellation()
        is_overruled = self._must_stop or self._responder.current not in (None, self._turn)
        self._must_stop, self._fed_at = False, time.monotonic()
        return replace(unit, must_listen=True) if is_overruled else unit

    async def _arrival(self) -> Unit:
        self._reason = "forced_listen"
        if self._input_due:  # A client may wait for each unit's answer, however long that takes.
            self._input_due = max(self._input_due, time.monotonic() + _LATENESS)
        while True:
            self._notice_cancellation()
            if self._waiting:
                if isinstance(unit := self._waiting.popleft(), Unit):
                    self._waiting_bytes -= _size(unit)
                    self._taken.set()
                    self._judge(unit)
                    return unit
                if unit == self.turns:
                    return replace(_SILENCE, must_speak=True)
                continue
            left = max(self._input_due, self._fed_at + 1) - time.monotonic()
            if self._turn and left <= 0:
                self._turn.silent_units += 1
                self._reason, self._input_due = "continuation_limit", 0
                most = _SILENT_UNITS[self._session.settings.auto_response]
                self._turn.is_cut = self._turn.silent_units >= most
                return replace(_SILENCE, must_listen=self._turn.is_cut)
            self._added.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._added.wait(), left if self._turn else None)

    def _notice_cancellation(self) -> None:
        if self._turn and self._turn.done.is_set():
            self._turn, self._must_stop = None, True

    async def _show(self, reaction: Reaction) -> None:
        session = self._session
        self._notice_cancellation()
        if reaction.decision != "speak":
            self._show_listening("model_listen" if reaction.decision == "listen" else self._reason)
        elif self._must_stop or self._responder.current not in (None, self._turn):
            self._must_stop = not reaction.ends_turn
        elif not self._turn:
            self._make_room()
            order = Order(session.settings, list(session.history.items), began=self._fed_at)
            self._responder.start(order, DuplexResponse)
            self._turn, self.turns = cast(DuplexResponse, self._responder.current), self.turns + 1
        if self._turn:
            await self._turn.add(reaction)
            if reaction.ends_turn or reaction.decision != "speak":
                self._turn = None

    def _make_room(self) -> None:
        history = self._session.history
        try:
            history.make_room(Item("assistant"), may_forget=True)
        except LimitExceeded:  # With no commits, there are no items of the person's to cut between.
            history.remove(history.items[: len(history.items) // 2 + 1])

    def _show_listening(self, reason: str) -> None:
        why = {"reason": reason, "model_listen": reason != "continuation_limit"}
        shown = {"object": "realtime.response", "status": "listening", "metadata": why}
        ended = {"response_id": self._turn.id} if self._turn else {}
        self._session.emit("response.listen", session_id=self._session.id, response=shown, **ended)
