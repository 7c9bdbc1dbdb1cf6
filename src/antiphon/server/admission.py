"""Decides who starts. A request that has started is never turned away, so newcomers bear an overload."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass, field

from antiphon.heap import Heap
from antiphon.protocol.caller import LANE, Lane
from antiphon.protocol.duplex import Unit
from antiphon.protocol.errors import Overloaded, Unavailable
from antiphon.protocol.events import AudioDelta, Event, Started

WAIT_SECONDS = 3.0  # For speech to recover, before a newcomer is refused
LATE_SECONDS = 0.8  # For the reaction to a second of a duplex conversation
_FOR_SPEECH = "what it can do without breaking up the speech that is playing"
_IN_HAND_SECONDS = 2
_AMPLE_SECONDS = 5  # In hand, enough to make the next sentence on half the cores
_MOST_STARTING = 4  # Or a quarter of the listeners, so that their cost shows before more are let in


@dataclass(eq=False)
class Ticket:
    """A request under way."""

    is_live: bool = False  # Its sound is played as it comes.
    began: float = field(default_factory=time.monotonic)
    waits_for_a_voice: bool = False  # It was accepted, and has no prompt that could explain a wait.
    has_output: bool = False
    spoke_at: float | None = None
    plays_until: float = 0.0
    unread_since: float | None = None

    def is_starting(self, now: float) -> bool:
        """A worker serves its listeners first, so one with no room leaves newcomers without output."""
        return not self.has_output and (self.waits_for_a_voice or now - self.began < 1)

    def is_playing(self, now: float) -> bool:
        """One whose client has stopped reading has only itself to blame."""
        return self.is_live and self.spoke_at is not None and now - (self.unread_since or now) < 1

    def is_running_dry(self, now: float) -> bool:
        """All speech begins with little in hand, and should have built up two seconds after six."""
        return self.plays_until - now < min(_IN_HAND_SECONDS, (now - (self.spoke_at or now)) / 3)


async def _live(events: AsyncIterator[Event]) -> AsyncIterator[Event]:
    """A request is submitted when its first event is asked for."""
    before = LANE.set(Lane.LIVE)
    try:
        event = await anext(events, None)
    finally:
        LANE.reset(before)
    while event is not None:
        yield event
        event = await anext(events, None)


@dataclass
class Admission:
    least: int = 8  # So many at once are let in, whatever becomes of speech.
    most: int = 1024
    most_with_speech: int = 128
    is_draining: bool = False
    refusals: int = 0
    tickets: set[Ticket] = field(default_factory=set)
    _waiting: int = 0
    _queue: asyncio.Lock = field(default_factory=asyncio.Lock)
    _heap: Heap = field(default_factory=Heap)

    def check_open(self) -> None:
        if self.is_draining:
            raise Unavailable("The server is shutting down.")

    def check_room(self) -> None:
        count, now = len(self.tickets) + self._waiting, time.monotonic()
        if count >= self.most:
            raise self._refusal(f"its limit of {self.most} requests at once (--max-concurrent-requests)")
        is_crowded = count >= max(self.least, self.most_with_speech)
        if is_crowded and any(ticket.is_playing(now) for ticket in self.tickets):
            raise self._refusal(_FOR_SPEECH)

    def speech_needs_the_cores(self) -> bool:
        """Any thread may ask."""
        now = time.monotonic()
        return any(
            ticket.is_playing(now) and ticket.plays_until - now < _AMPLE_SECONDS
            for ticket in self.tickets.copy()
        )

    @asynccontextmanager
    async def admit(self) -> AsyncIterator[Ticket]:
        self.check_room()
        self._waiting += 1
        try:
            async with asyncio.timeout(WAIT_SECONDS), self._queue:
                while self._endangers_speech():
                    await asyncio.sleep(0.02)
        except TimeoutError:
            raise self._refusal(_FOR_SPEECH) from None
        finally:
            self._waiting -= 1
        with self._holding(Ticket()) as ticket:
            yield ticket

    async def watch(
        self, events: AsyncGenerator[Event, None], held: Ticket | None = None
    ) -> AsyncGenerator[Event, None]:
        """With no ticket, the events are an answer in a live conversation, which is never refused."""
        with nullcontext(held) if held else self._holding(Ticket(is_live=True)) as ticket:
            try:
                async with aclosing(events):
                    async for event in events if held else _live(events):
                        ticket.unread_since = now = time.monotonic()
                        ticket.waits_for_a_voice = isinstance(event, Started) and not event.prompt_token_ids
                        ticket.has_output |= not isinstance(event, Started)
                        if isinstance(event, AudioDelta):
                            ticket.spoke_at = ticket.spoke_at or now
                            ticket.plays_until = (
                                max(ticket.plays_until, now) + len(event.samples) / event.rate
                            )
                        yield event
                        ticket.unread_since = None
            finally:
                ticket.spoke_at = None

    @contextmanager
    def pacing(self, next_unit: Callable[[], Awaitable[Unit]]) -> Iterator[Callable[[], Awaitable[Unit]]]:
        """A duplex conversation cannot get ahead, so it is short of sound when a reaction is late."""
        ticket = Ticket(is_live=True, has_output=True, spoke_at=-math.inf, plays_until=math.inf)

        async def timed() -> Unit:
            ticket.unread_since = now = time.monotonic()
            was_late = ticket.is_running_dry(now)
            ticket.plays_until = 0 if was_late else math.inf
            unit = await next_unit()
            ticket.unread_since, ticket.plays_until = None, time.monotonic() + _IN_HAND_SECONDS + LATE_SECONDS
            return unit

        with self._holding(ticket):
            yield timed

    @contextmanager
    def _holding(self, ticket: Ticket) -> Iterator[Ticket]:
        self.tickets.add(ticket)
        self._heap.note(is_busy=True)
        try:
            yield ticket
        finally:
            self.tickets.remove(ticket)
            self._heap.note(is_busy=bool(self.tickets))

    def _endangers_speech(self) -> bool:
        now = time.monotonic()
        playing = [ticket for ticket in self.tickets if ticket.is_playing(now)]
        if len(self.tickets) < self.least or not playing:
            return False
        starting = sum(ticket.is_starting(now) for ticket in self.tickets)
        most_starting = max(_MOST_STARTING, len(playing) // 4)
        return starting >= most_starting or any(ticket.is_running_dry(now) for ticket in playing)

    def _refusal(self, limit: str) -> Overloaded:
        self.refusals += 1
        return Overloaded(f"The server is at {limit}. Try again shortly.")
