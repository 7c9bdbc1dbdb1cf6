"""Whose work it is, and so how urgent."""

import enum
import time
from typing import Protocol

from antiphon.protocol.caller import Lane

_AMPLE_SECONDS = 6.0  # Of sound in hand: a whole sentence is made in one step, and others may be due first.
_SHORT_SECONDS = 2.0


class Urgency(enum.IntEnum):
    """Work of each kind holds back that of the later kinds."""

    NOW = 0  # A live turn that has yet to begin, or a listener who is short of sound
    SOON = 1  # A small request that has yet to begin
    NONE = 2


class Closable(Protocol):
    def close(self) -> None: ...


class Owner:
    """One request or conversation, as the scheduler sees it."""

    def __init__(self, cache_salt: str = "") -> None:
        self.cache_salt = cache_salt
        self.arrival = time.monotonic()
        self.lane = Lane.USUAL
        self.is_small = False  # As far as is known: the scheduler clears this when it proves otherwise.
        self.is_starting = True  # Its caller has had none of the answer.
        self.steps = 0  # Of any network
        self.queued_seconds = 0.0  # Until a decoder first took up its work
        self.caches: set[Closable] = set()
        self._audio_ends: float | None = None
        self._has_heard = False

    def plays(self, seconds: float) -> None:
        """Note audio sent to the listener. With 0, note only that someone is listening."""
        if self.lane is not Lane.BULK:
            self._audio_ends = max(self._audio_ends or 0.0, time.monotonic()) + seconds
            self._has_heard |= seconds > 0

    def urgency(self) -> Urgency:
        if self._has_heard:
            return Urgency.NOW if self._in_hand() < _SHORT_SECONDS else Urgency.NONE
        if not self.is_starting and self._audio_ends is None:  # Text does not begin a spoken answer.
            return Urgency.NONE
        return Urgency.NOW if self.lane is Lane.LIVE else Urgency.SOON if self.is_small else Urgency.NONE

    def deadline(self) -> float:
        """When work asked for now should run.

        A listener with under two seconds in hand goes ahead of text, and one with more goes behind. One who
        has heard nothing yet counts as having a second. The difference is bounded, so nobody starves.
        """
        now = time.monotonic()
        if self._audio_ends is None:
            return now
        in_hand = min(self._in_hand(), _AMPLE_SECONDS) if self._has_heard else 1.0
        return now + (in_hand - _SHORT_SECONDS) / 4

    def precedence(self) -> tuple[int, float]:
        """Outranks the deadline among the calls to one network.

        A newcomer gets its first sound only when those who are listening have plenty, so no more begin than
        can be kept playing. If not all can be, the eldest are. A live turn is no newcomer.
        """
        if not self._has_heard or (in_hand := self._in_hand()) >= _AMPLE_SECONDS:
            return (1, 0.0) if self.urgency() is Urgency.NOW else (4, not self.is_small or self.steps > 0)
        if in_hand < _AMPLE_SECONDS / 2:
            return 0 if self.lane is Lane.LIVE else 2, self.arrival
        return 3, in_hand

    def _in_hand(self) -> float:
        return max((self._audio_ends or 0.0) - time.monotonic(), 0.0)
