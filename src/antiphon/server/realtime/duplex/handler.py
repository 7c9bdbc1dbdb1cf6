"""What a client's events mean in a duplex conversation."""

import asyncio
from dataclasses import replace
from typing import Any

from antiphon.media.fetch import decode_base64
from antiphon.media.image import decode_image
from antiphon.protocol.duplex import DuplexRequest, Unit
from antiphon.protocol.errors import InvalidRequest, LimitExceeded
from antiphon.protocol.limits import MAX_DECODED_PIXELS
from antiphon.protocol.parts import Picture, Pixels, Samples
from antiphon.server.realtime.duplex.floor import Floor
from antiphon.server.realtime.duplex.overlap import Hints, OverlapHandler
from antiphon.server.realtime.duplex.seconds import Seconds, is_loud
from antiphon.server.realtime.input.turns import Turns
from antiphon.server.realtime.items import Item
from antiphon.server.realtime.output.responder import Responder
from antiphon.server.realtime.session import Session
from antiphon.server.realtime.settings import Settings
from antiphon.server.schemas.fields import Json

_MAX_FRAMES, _MAX_FRAME_CHARS = 2, 4_000_000


def camera_frame(item: Item) -> Picture | None:
    """A picture that comes by itself."""
    return item.parts[0] if len(item.parts) == 1 and isinstance(item.parts[0], Picture) else None


class DuplexHandler(OverlapHandler):
    """The model's conversation begins with the first sound, so until then its settings may change."""

    answers_items = False

    def __init__(self, session: Session, responder: Responder, turns: Turns) -> None:
        super().__init__(session, responder, turns)
        self._seconds = Seconds()
        self._floor: Floor | None = None
        self._held: list[Unit] = []  # Without `auto_response`, until a response is asked for
        self._committed = 0  # Of the held units
        self._has_camera = False
        self._typed: Item | None = None  # The last item that the client made itself

    def _request(self, settings: Settings) -> DuplexRequest:
        return DuplexRequest(
            instructions=settings.instructions,
            opening=settings.initial_user_text,
            speaks="audio" in settings.output_modalities,
            temperature=settings.temperature,
            seed=settings.seed,
            max_unit_tokens=None if settings.max_output_tokens == "inf" else settings.max_output_tokens,
            listening_units=settings.force_listen_count,
            window=settings.window(self._session.service.info.max_model_len, settings.may_forget),
        )

    def _change(self, new: Settings) -> str | None:
        """What these settings would change of the model's conversation."""
        old, service = self._session.settings, self._session.service
        before, after = self._request(old), self._request(new)
        if before.window != after.window:
            return "sliding_window"
        if before.instructions != after.instructions:
            return "instructions"
        voices = [(each.ref_audio, each.shown_output(service)["voice"]) for each in (old, new)]
        is_same = before == after and voices[0] == voices[1]
        return None if is_same and new.is_duplex(service) else "session"

    def admit(self, settings: Settings) -> None:
        if self._floor and (change := self._change(settings)):
            message = "Only formats, policies and turn detection can change once the model has begun to hear."
            raise InvalidRequest(message, "session", f"{change}_update_unsupported")

    async def _pass_on(self, units: list[Unit], piece_seconds: float | None = None) -> None:
        session, settings = self._session, self._session.settings
        is_news = bool(units) or piece_seconds is None
        if not self._floor or (self._floor.task.done() and is_news):  # Afresh, after a failure
            request = replace(self._request(settings), voice_sample=await session.voice_sample(settings))
            turns = self._floor.turns if self._floor else 0
            self._floor = Floor(session, self._responder, self._judge, request, turns)
        self._held += units
        if settings.auto_response:
            units, self._held = self._held, []
            await self._floor.add(units, piece_seconds)

    async def hear(self, samples: Samples, rate: int) -> None:
        await self.append(samples, rate, {})

    async def append(self, samples: Samples, rate: int, event: Json) -> None:
        session, hints, seconds = self._session, Hints.read(event), len(samples) / rate
        if hints.video_frames and not seconds:
            raise InvalidRequest("`video_frames` must come with audio.", "audio", "invalid_input_modality")
        most = session.service.limits.max_turn_seconds
        if not session.settings.auto_response and len(self._held) + seconds > most:
            raise LimitExceeded(f"At most {most} seconds of audio can wait for `response.create`.")
        is_speech = is_loud(samples) if hints.is_speech is None else hints.is_speech
        if not self._admits(hints, is_speech, 1000 * seconds):
            return
        if hints.video_frames:
            frames = await self._frames(hints.video_frames)
            held = [frame for unit in self._held for frame in unit.frames]
            if sum(frame.size // 3 for frame in (*held, *frames)) > MAX_DECODED_PIXELS:
                message = f"At most {MAX_DECODED_PIXELS:,} pixels of frames can wait for `response.create`."
                raise LimitExceeded(message, "video_frames")
            self._seconds.views.append(frames)
            self._has_camera = True
        self._notice_sound(is_speech, seconds)
        marks = hints.is_speech, hints.force_listen, hints.action == "listen"
        for start in range(0, len(samples), rate):
            await self._pass_on(self._seconds.add(samples[start : start + rate], rate, *marks), seconds)
            await asyncio.sleep(0)
        await self._turns.hear(samples, rate)

    def _notice_sound(self, is_speech: bool, seconds: float) -> None:
        """It has been accepted, and the model is about to hear it."""

    async def _frames(self, given: Any) -> tuple[Pixels, ...]:
        service, sight = self._session.service, self._session.service.info.sight
        assert sight
        try:
            if (
                not isinstance(given, list)
                or len(given) > _MAX_FRAMES
                or not all(isinstance(each, str) and len(each) <= _MAX_FRAME_CHARS for each in given)
            ):
                raise InvalidRequest(
                    f"Send at most {_MAX_FRAMES} base64 frames, of at most {_MAX_FRAME_CHARS:,} characters."
                )
            sizes = service.limits.max_image_pixels, sight.video_side
            return tuple([await service.decode(decode_image, decode_base64(each), *sizes) for each in given])
        except InvalidRequest as error:
            raise InvalidRequest(error.message, "video_frames", "invalid_video_frames") from error

    def notice(self, item: Item) -> None:
        self._typed = item
        if (frame := camera_frame(item)) and not self._has_camera:  # Or frames come with the sound.
            self._seconds.views.append((frame.pixels,))

    async def obey(self, event: Json) -> bool:
        match event["type"]:
            case "input_audio_buffer.clear":
                self._seconds = Seconds()
                del self._held[self._committed :]
                return False
            case "response.create":
                return await self._respond(event.get("response") or {})
            case "response.cancel":
                return bool(self._floor and self._floor.withdraw()) and not self._responder.current
            case _:
                return await super().obey(event)

    async def commit(self, event: Json) -> None:
        hints = Hints.read(event)
        units = self._seconds.flush()
        if self._floor:
            await self._pass_on([] if hints.is_speech is False else units)
            settings = self._session.settings
            if settings.auto_response and settings.initial_user_text.strip() and not self._floor.turns:
                self._floor.ask()  # The opening text needs a unit to be answered in, and no more may come.
        self._committed = len(self._held)
        self._turns.commit(shortest=1e-6)
        if hints.response_create and not self._session.settings.auto_response:
            await self._respond({})

    @property
    def _follows_typing(self) -> bool:
        said = (item for item in reversed(self._session.history.items) if not item.response_id)
        return self._typed is not None and next(said, None) is self._typed

    async def _respond(self, given: Any) -> bool:
        """What the model's conversation cannot answer is answered as a chat, from the items."""
        session = self._session
        settings = session.settings.updated(session.service, given, "response")
        is_special = (
            self._change(settings)
            or settings.audio != session.settings.audio
            or any(map(given.get, ("input", "metadata")))
            or given.get("conversation") == "none"
        )
        if is_special or self._follows_typing or not (self._floor or settings.initial_user_text):
            return False
        await self._pass_on([])
        assert self._floor
        units, self._held, self._committed = self._held, [], 0
        await self._floor.add(units, None)
        self._floor.ask()
        return True
