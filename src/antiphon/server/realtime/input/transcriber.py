"""Input transcription: asks the Transcribe task for the words of each recording, once."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Self

from antiphon.logs import explained
from antiphon.protocol.events import Segment
from antiphon.protocol.parts import Audio, Samples
from antiphon.protocol.requests import TranscriptionRequest
from antiphon.server.exchange import error_body
from antiphon.server.realtime.items import Item, Sound
from antiphon.server.realtime.session import Session
from antiphon.server.realtime.settings import Transcription

_EVENT = "conversation.item.input_audio_transcription"
_MAX_WAITING = 4


@dataclass(eq=False)
class LiveSound(Sound):
    """A recording that is transcribed while it is being made. `audio` is set once it has ended."""

    start: int = 0  # Positions in the microphone's sound
    end: int = 0
    words: str = ""  # So far
    is_shown: bool = False  # The client is told them as they come.
    _pieces: asyncio.Queue[Audio | None] = field(default_factory=asyncio.Queue)

    def add(self, samples: Samples) -> None:
        self.end += len(samples)
        self._pieces.put_nowait(Audio(samples))

    def finish(self, audio: Audio) -> Self:
        self.audio = audio
        self._pieces.put_nowait(None)
        return self

    async def pieces(self) -> AsyncIterator[Audio]:
        while piece := await self._pieces.get():
            yield piece


def _request(audio: Audio, options: Transcription | None, is_live: bool = False) -> TranscriptionRequest:
    options = options or Transcription()
    return TranscriptionRequest(
        audio=audio,
        language=options.language,
        languages=tuple(options.languages or ()),
        prompt=", ".join(filter(None, [options.prompt, *(options.keywords or ())])),
        is_live=is_live,
    )


def _settle(sound: Sound, segments: list[Segment]) -> None:
    sound.transcript = "".join(segment.text for segment in segments).strip()
    sound.heard_at, sound.is_cut = time.monotonic(), any(segment.is_cut for segment in segments)


class Transcriber:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._turn = asyncio.Lock()
        self._waiting: deque[asyncio.Task[None]] = deque()

    @property
    def _is_needed(self) -> bool:
        return bool(self._session.settings.transcription or self._session.service.info.hears_by_transcript)

    def hear(self, sound: Sound) -> None:
        if sound.audio and not sound.hearing and self._is_needed:
            request = _request(sound.audio, self._session.settings.transcription)
            sound.hearing = self._session.spawn(self._transcribe(sound, request))

    def hear_live(self, item_id: str, start: int) -> LiveSound | None:
        """None if the words are not needed, or the model cannot give them until the recording has ended."""
        if not (self._is_needed and self._session.service.info.hears_live):
            return None
        options = self._session.settings.transcription
        sound = LiveSound(None, start=start, end=start, is_shown=bool(options))
        sound.hearing = self._session.spawn(self._follow(sound, item_id, options))
        return sound

    def hear_for_prompt(self, items: list[Item]) -> None:
        """Those whose words would stand in for them. They go in order, so `keep_up` counts only the last."""
        if self._session.service.info.hears_by_transcript:
            unheard = [sound for item in items for sound in item.sounds if not sound.hearing]
            for sound in unheard:
                self.hear(sound)
            self._waiting.extend([sound.hearing for sound in unheard if sound.hearing][-1:])

    def report(self, item: Item) -> None:
        """Tell the client the words of an item that it now knows."""
        for index, part in enumerate(item.parts):
            if isinstance(part, Sound) and part.audio:
                self.hear(part)
                if part.hearing:
                    self._waiting.append(
                        self._session.spawn(self._report(item, index, part, part.audio.seconds))
                    )

    async def keep_up(self) -> None:
        """Slows a client that sends recordings faster than they can be heard."""
        while len(self._waiting) > _MAX_WAITING:
            await asyncio.wait([self._waiting.popleft()])

    async def _transcribe(self, sound: Sound, request: TranscriptionRequest) -> None:
        try:
            async with self._turn, self._session.run(request, is_counted=False) as events:
                _settle(sound, [event async for event in events if isinstance(event, Segment)])
        except Exception as error:
            sound.error = explained(error)

    async def _follow(self, sound: LiveSound, item_id: str, options: Transcription | None) -> None:
        """It passes no admission: an open microphone may be silent for minutes, and keeps nobody waiting."""
        session, segments, pieces = self._session, list[Segment](), sound.pieces()
        try:
            request = _request(await anext(pieces), options, is_live=True)
            async with aclosing(session.service.worker.run(request, sound=pieces)) as events:
                async for segment in (event async for event in events if isinstance(event, Segment)):
                    segments.append(segment)
                    words = "".join(each.text for each in segments).strip()
                    delta, sound.words = words[len(sound.words) :], words
                    if sound.is_shown and delta:
                        session.emit(f"{_EVENT}.delta", item_id=item_id, content_index=0, delta=delta)
            _settle(sound, segments)
        except Exception as error:
            sound.error = explained(error)

    async def _report(self, item: Item, index: int, sound: Sound, seconds: float) -> None:
        assert sound.hearing
        session, place = self._session, {"item_id": item.id, "content_index": index}
        is_wanted = session.settings.transcription is not None
        await sound.hearing
        session.history.recount(item)
        if sound.error:
            session.emit(f"{_EVENT}.failed", **place, **error_body(sound.error))
        elif is_wanted:
            if sound.transcript and not (isinstance(sound, LiveSound) and sound.is_shown):
                session.emit(f"{_EVENT}.delta", **place, delta=sound.transcript)
            usage = {"type": "duration", "seconds": seconds}
            mark = {"status": "incomplete"} if sound.is_cut else {}
            session.emit(f"{_EVENT}.completed", **place, transcript=sound.transcript, usage=usage, **mark)
