"""Input transcription: asks the Transcribe task for the words of each recording, once."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Self

from antiphon.logs import explained
from antiphon.protocol.caller import LANE, Lane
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
    earlier_words: str = ""  # As they stood when the speech last resumed
    options: Transcription | None = None  # With any, the client is told the words as they come.
    _pieces: asyncio.Queue[Audio | None] = field(default_factory=asyncio.Queue)

    def add(self, samples: Samples) -> None:
        self.end += len(samples)
        self._pieces.put_nowait(Audio(samples))

    def finish(self, audio: Audio | None) -> Self:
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
    sound.transcribed_at, sound.is_cut = time.monotonic(), any(segment.is_cut for segment in segments)
    sound.segments = segments


class Transcriber:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._turn = asyncio.Lock()
        self._waiting: deque[asyncio.Task[None]] = deque()

    def transcribe(self, sound: Sound) -> None:
        """Begin, unless nobody needs the words."""
        options = self._session.settings.transcription
        if sound.audio and not sound.transcription and (options or sound.needs_transcript):
            self.start(sound)

    def start(self, sound: Sound) -> asyncio.Task[None]:
        assert sound.audio
        request = _request(sound.audio, self._session.settings.transcription)
        sound.transcription = self._session.spawn(self._run(sound, request))
        return sound.transcription

    def transcribe_live(self, item_id: str, start: int) -> LiveSound | None:
        """None if the words are not needed, or the model cannot give them until the recording has ended."""
        session = self._session
        if not session.service.info.hears_live:
            return None
        sound = LiveSound.recorded(session.service, None)
        sound.start, sound.end, sound.options = start, start, session.settings.transcription
        if sound.options or sound.needs_transcript:
            sound.transcription = session.spawn(self._follow(sound, item_id))
        return sound if sound.transcription else None

    def transcribe_for_prompt(self, items: list[Item]) -> None:
        """They go in order, so `keep_up` counts only the last."""
        sounds = [sound for item in items for sound in item.sounds if sound.needs_transcript]
        new = [sound for sound in sounds if not sound.transcription]
        for sound in new:
            self.transcribe(sound)
        self._waiting.extend([sound.transcription for sound in new if sound.transcription][-1:])

    def report(self, item: Item) -> None:
        """Tell the client the words of an item that it now knows."""
        for index, part in enumerate(item.parts):
            if isinstance(part, Sound) and part.audio:
                self.transcribe(part)
                if part.transcription:
                    report = self._report(item, index, part, part.audio.seconds)
                    self._waiting.append(self._session.spawn(report))

    async def keep_up(self) -> None:
        """Slows a client that sends recordings faster than they can be transcribed."""
        while len(self._waiting) > _MAX_WAITING:
            await asyncio.wait([self._waiting.popleft()])

    async def _run(self, sound: Sound, request: TranscriptionRequest) -> None:
        try:
            async with self._turn, self._session.run(request, is_counted=False) as events:
                _settle(sound, [event async for event in events if isinstance(event, Segment)])
        except Exception as error:
            sound.error = explained(error)

    async def _follow(self, sound: LiveSound, item_id: str) -> None:
        """It passes no admission: an open microphone may be silent for minutes, and keeps nobody waiting."""
        session, segments, pieces = self._session, list[Segment](), sound.pieces()
        LANE.set(Lane.LIVE)
        try:
            request = _request(await anext(pieces), sound.options, is_live=True)
            async with aclosing(session.service.worker.run(request, sound=pieces)) as events:
                async for segment in (event async for event in events if isinstance(event, Segment)):
                    segments.append(segment)
                    words = "".join(each.text for each in segments).strip()
                    delta, sound.words = words[len(sound.words) :], words
                    if sound.options and delta:
                        session.emit(f"{_EVENT}.delta", item_id=item_id, content_index=0, delta=delta)
            _settle(sound, segments)
        except Exception as error:
            sound.error = explained(error)

    async def _report(self, item: Item, index: int, sound: Sound, seconds: float) -> None:
        assert sound.transcription
        session, place = self._session, {"item_id": item.id, "content_index": index}
        is_wanted = session.settings.transcription is not None
        await sound.transcription
        session.history.recount(item)
        if sound.error:
            session.emit(f"{_EVENT}.failed", **place, **error_body(sound.error))
        elif is_wanted:
            if sound.transcript and not (isinstance(sound, LiveSound) and sound.options):
                session.emit(f"{_EVENT}.delta", **place, delta=sound.transcript)
            usage = {"type": "duration", "seconds": seconds}
            mark = {"status": "incomplete"} if sound.is_cut else {}
            session.emit(f"{_EVENT}.completed", **place, transcript=sound.transcript, usage=usage, **mark)
