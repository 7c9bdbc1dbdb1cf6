"""Whose work it is, and so how urgent."""

import time
from typing import Protocol


class Closable(Protocol):
    def close(self) -> None: ...


class Owner:
    """One request or conversation, as the scheduler sees it."""

    def __init__(self, cache_salt: str = "") -> None:
        self.cache_salt = cache_salt
        self.arrival = time.monotonic()
        self.queued_seconds = 0.0  # Until a decoder first took up its work
        self.caches: set[Closable] = set()
        self._audio_ends: float | None = None

    def plays(self, seconds: float) -> None:
        """Note audio sent to the listener. With 0, note only that someone is listening."""
        self._audio_ends = max(self._audio_ends or 0.0, time.monotonic()) + seconds

    def deadline(self) -> float:
        """When work asked for now should run.

        A listener with under a second in hand goes ahead of text, and one with more goes behind.
        The difference is bounded, so nobody starves.
        """
        now = time.monotonic()
        if self._audio_ends is None:
            return now
        in_hand = min(max(self._audio_ends - now, 0.0), 5.0)
        return now + (in_hand - 1.0) / 4
