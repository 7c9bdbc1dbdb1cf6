"""Finds the words of a conversation's recordings, one at a time and each once."""

import asyncio
import time
from collections import deque

from antiphon.executor.logs import explained
from antiphon.protocol.events import Segment
from antiphon.protocol.requests import TranscriptionRequest
from antiphon.server.exchange import error_body
from antiphon.server.realtime.items import Item, Sound
from antiphon.server.realtime.session import Session
from antiphon.server.realtime.settings import Transcription

_EVENT = "conversation.item.input_audio_transcription"
_MAX_WAITING = 4


class Transcriber:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._turn = asyncio.Lock()
        self._waiting: deque[asyncio.Task[None]] = deque()

    def hear(self, sound: Sound) -> None:
        """Begin, unless nobody needs the words."""
        session, options = self._session, self._session.settings.transcription
        if sound.audio and not sound.hearing and (options or session.service.info.hears_by_transcript):
            sound.hearing = session.spawn(self._transcribe(sound, options or Transcription()))

    def hear_all(self, items: list[Item]) -> None:
        """They are heard in order, so `keep_up` need count only the last."""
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

    async def _transcribe(self, sound: Sound, options: Transcription) -> None:
        assert sound.audio
        languages = tuple(options.languages or ())
        prompt = ", ".join(filter(None, [options.prompt, *(options.keywords or ())]))
        request = TranscriptionRequest(
            audio=sound.audio, language=options.language, languages=languages, prompt=prompt
        )
        try:
            async with self._turn, self._session.run(request, is_counted=False) as events:
                segments = [event async for event in events if isinstance(event, Segment)]
            sound.transcript = "".join(segment.text for segment in segments).strip()
            sound.heard_at, sound.is_cut = time.monotonic(), any(segment.is_cut for segment in segments)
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
            if sound.transcript:
                session.emit(f"{_EVENT}.delta", **place, delta=sound.transcript)
            usage = {"type": "duration", "seconds": seconds}
            mark = {"status": "incomplete"} if sound.is_cut else {}
            session.emit(f"{_EVENT}.completed", **place, transcript=sound.transcript, usage=usage, **mark)
