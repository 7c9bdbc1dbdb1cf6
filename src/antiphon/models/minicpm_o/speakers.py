"""Keeps the memory of Token2wav's streams within a budget: further speakers wait for their turn."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Protocol
from weakref import WeakSet

from antiphon.models.minicpm_o.voices import VoicePrompt

STALLED_SECONDS = 3.0  # A stream that is being played asks for sound every second.


class Speaker(Protocol):
    voice: VoicePrompt

    def forget(self) -> None:
        """Let go of its cache. It may go on afterwards."""


class Speakers:
    """One speaker is always let in. One who has stalled gives way, so nobody waits for a slow reader."""

    def __init__(self, budget: int, size: Callable[[list[VoicePrompt], set[VoicePrompt]], int]) -> None:
        """`size` gives the bytes for a speaker in each of some voices, and for those that are primed."""
        self.budget, self._size = budget, size
        self.idle_since: dict[Speaker, float] = {}  # Of all who are in
        self._primed: WeakSet[VoicePrompt] = WeakSet()
        self._queue, self._room = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def calling(self, speaker: Speaker) -> AsyncIterator[None]:
        """Around each call to the network. The speaker stays in, until it leaves or stalls."""
        if speaker not in self.idle_since:
            async with self._queue:
                while not self._make_room(speaker):
                    self._room.clear()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(STALLED_SECONDS / 4):
                            await self._room.wait()
        self._primed.add(speaker.voice)
        self.idle_since[speaker] = math.inf
        try:
            yield
        finally:
            self.idle_since[speaker] = time.monotonic()

    def leave(self, speaker: Speaker) -> None:
        speaker.forget()
        self.idle_since.pop(speaker, None)
        self._room.set()

    def _make_room(self, newcomer: Speaker) -> bool:
        while True:
            voices = [each.voice for each in (*self.idle_since, newcomer)]
            if self._size(voices, {*voices, *self._primed}) <= self.budget:
                return True
            if unused := next((voice for voice in self._primed if voice not in voices), None):
                unused.primed = {}
                self._primed.remove(unused)
            elif not self.idle_since:
                return True
            elif min(self.idle_since.values()) < time.monotonic() - STALLED_SECONDS:
                self.leave(min(self.idle_since, key=self.idle_since.__getitem__))
            else:
                return False
