"""What the parts of one conversation share."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from typing import Any, Protocol

from antiphon.logs import explained
from antiphon.protocol.errors import AntiphonError, InvalidRequest
from antiphon.protocol.events import Event
from antiphon.protocol.parts import Audio, Samples
from antiphon.protocol.requests import Request
from antiphon.server.realtime.history import History
from antiphon.server.realtime.outbox import Outbox, error_event, new_id
from antiphon.server.realtime.settings import Settings
from antiphon.server.schemas.attachments import Attachments
from antiphon.server.service import Service


class Player(Protocol):
    """Plays answers to the person, where the server does that and not the client."""

    rate: int

    async def play(self, response_id: str, item_id: str, samples: Samples) -> None:
        """Waits while enough is queued. The wait is cancelled if the response is."""

    def end(self, response_id: str) -> None:
        """The response has no more audio, and may have had none. What is queued plays on."""

    def cut(self) -> dict[str, float]:
        """Drops what is queued. Returns the seconds that were played of each item that lost any."""


class Session:
    def __init__(self, service: Service, settings: Settings, outbox: Outbox, player: Player | None) -> None:
        self.id, self.conversation_id = new_id("sess"), new_id("conv")
        self.service = service
        self.settings = settings
        self.player = player
        self.plays_until = 0.0  # When the audio that was sent will have been played
        self.priming: asyncio.Task[None] | None = None  # Puts the history into the cache
        self.begun_ahead: dict[str, int] = {}  # Answers, for the latest turn that had any
        self.outbox = outbox
        self.emit = self.outbox.emit
        self.history = History(service, self.outbox)
        self._reference: tuple[str, Audio | None] = "", None  # The last `ref_audio` that was tried
        self._tasks: set[asyncio.Task[None]] = set()

    def run(self, request: Request, is_counted: bool = True) -> "aclosing[AsyncGenerator[Event, None]]":
        return self.service.run(request, None, self.id, is_counted)

    async def fetch_reference(self, source: str) -> None:
        if source and not (self._reference[0] == source and self._reference[1]):
            try:
                sample = await Attachments(self.service, video_sound=False).voice(source, "session.ref_audio")
            except AntiphonError:
                if source == self.settings.ref_audio:  # It is not fetched again for every piece of sound.
                    self._reference = source, None
                raise
            self._reference = source, sample

    async def voice_sample(self, settings: Settings) -> Audio | None:
        if not (voice := settings.voice(self.service)) or not settings.ref_audio:
            return self.service.voice_sample(voice)
        if settings.ref_audio != self._reference[0]:
            await self.fetch_reference(settings.ref_audio)
        if not (sample := self._reference[1]):
            raise InvalidRequest("The `ref_audio` could not be used: set another.", "session.ref_audio")
        return sample

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.outbox.add(error_event(explained(error)))
