"""Starts and stops a conversation's responses."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from antiphon.protocol.errors import InvalidRequest, LimitExceeded
from antiphon.server.realtime.items import Item
from antiphon.server.realtime.output.response import Order, Response
from antiphon.server.realtime.session import Session

_MAX_OUT_OF_BAND = 8
_REACTION_SECONDS = 0.5  # For `speech_started` to reach a client, and its `response.cancel` to come back


class Responder:
    """One response at a time writes to the conversation. Out-of-band ones run beside it."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._started: list[Response] = []
        self.interruptions = 0
        self._was_cut = False  # By a truncation, which clients follow with a `response.cancel`
        self._barged_in_at = -math.inf

    @property
    def expects_late_cancel(self) -> bool:
        """A barge-in has just stopped a response, and a `response.cancel` that names none is for that one.

        LiveKit sends it on `speech_started`. After a short "Stop", the next response may be owed by then.
        """
        return time.monotonic() - self._barged_in_at < _REACTION_SECONDS

    def forget_barge_in(self) -> None:
        self._barged_in_at = -math.inf

    @contextmanager
    def holding_up_client(self) -> Iterator[None]:
        """While one of its events is obeyed the rest wait, so that time is not the client's."""
        began = time.monotonic()
        try:
            yield
        finally:
            self._barged_in_at += time.monotonic() - max(began, self._barged_in_at)

    @property
    def active(self) -> list[Response]:
        self._started = [response for response in self._started if not response.done.is_set()]
        return self._started

    @property
    def current(self) -> Response | None:
        return next((response for response in self.active if response.order.is_in_band), None)

    @property
    def unplayed(self) -> Item | None:
        """The last spoken answer, if its client has yet to acknowledge some of it."""
        item = next((item for item in reversed(self._session.history.items) if item.timeline), None)
        return item if item and item.timeline and item.timeline.acknowledged < item.timeline.seconds else None

    def start(self, order: Order, kind: type[Response] = Response) -> None:
        if order.is_in_band and (current := self.current):
            message = (
                f"The conversation already has an active response, {current.id}: wait for it or cancel it."
            )
            raise InvalidRequest(message, code="conversation_already_has_active_response")
        if not order.is_in_band and len(self.active) - bool(self.current) >= _MAX_OUT_OF_BAND:
            raise LimitExceeded(f"The limit is {_MAX_OUT_OF_BAND} out-of-band responses at once.")
        if order.answers_history:
            self._session.history.end_round()
        self._was_cut = False
        self._started.append(kind(self._session, order))

    def cancel(self, response_id: str | None) -> None:
        named = (response for response in self.active if response.id == response_id)
        was_cut, self._was_cut = self._was_cut, False
        response, unplayed = next(named, None) if response_id else self.current, self.unplayed
        if response and not response_id and self.expects_late_cancel:
            response = unplayed = None
        if unplayed and (response_id or (response and response.id)) in (None, unplayed.response_id):
            self.interrupt("client_cancelled")
        elif response:
            response.cancel("client_cancelled")
            self.interruptions += response.order.is_in_band
        elif not was_cut:
            raise InvalidRequest(
                "Cancellation failed: no active response found.", code="response_cancel_not_active"
            )

    def stop_writing(self, item: Item) -> None:
        if (current := self.current) and item in current.output:
            current.cancel("client_cancelled")
            self._was_cut = True

    def interrupt(self, reason: str) -> None:
        """Stop the answer. Where the server plays it, or is told what was played, the rest is cut."""
        session = self._session
        played = session.player.cut() if session.player else {}
        if (item := self.unplayed) and item.timeline:
            played[item.id] = item.timeline.acknowledged
        session.plays_until = 0
        self.interruptions += bool(played or self.current)
        if current := self.current:
            current.cancel(reason)
            if reason == "turn_detected":
                self._barged_in_at = time.monotonic()
        for item in session.history.items:
            if item.id in played:
                self.truncate(item, round(1000 * played[item.id]))

    def truncate(self, item: Item, end_ms: int) -> None:
        assert item.timeline
        self.stop_writing(item)
        item.text = item.timeline.cut(item.text, end_ms / 1000)
        self._session.history.recount(item)
        item.timeline.acknowledged = math.inf  # The rest is known to have been played.
        self._session.emit(
            "conversation.item.truncated", item_id=item.id, content_index=0, audio_end_ms=end_ms
        )
