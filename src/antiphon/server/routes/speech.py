"""POST /v1/audio/speech."""

import asyncio
import os
from collections.abc import AsyncIterator
from typing import IO, Literal

from fastapi import APIRouter
from fastapi.responses import Response
from pydantic import Field

from antiphon.media.encode import FORMATS
from antiphon.protocol.errors import AntiphonError, InvalidRequest
from antiphon.protocol.events import AudioDelta, Event, Finished
from antiphon.protocol.info import Task
from antiphon.protocol.parts import OUTPUT_RATE, Audio
from antiphon.protocol.requests import SpeechRequest
from antiphon.server.exchange import ByteStream, Current
from antiphon.server.openapi import EVENTS, gives, takes
from antiphon.server.replies.speech import Broadcast, read_out, record, to_base64
from antiphon.server.schemas.attachments import Attachments
from antiphon.server.schemas.fields import (
    AudioFormat,
    Fields,
    Json,
    Language,
    VoiceId,
    voice_name,
)
from antiphon.server.service import Service

router = APIRouter()


async def _sound(events: AsyncIterator[Event]) -> AsyncIterator[AudioDelta]:
    async for event in events:
        if isinstance(event, AudioDelta):
            yield event
        elif isinstance(event, Finished) and event.reason == "length":  # A file has no field to say so.
            raise AntiphonError("The speech was stopped before the end of the text.", code="incomplete")


class SpeechOptions(Fields):
    """How to say a text, on each of the routes that read aloud."""

    unsupported = {  # noqa: RUF012
        "task_type": ("CustomVoice",),  # A voice by its name
        **dict.fromkeys(
            """max_new_tokens speaker_embedding x_vector_only_mode
            extra_params word_timestamps initial_codec_chunk_frames non_streaming_mode""".split(),  # noqa: SIM905
            (False, {}),
        ),
    }

    model: str | None = None
    voice: str | VoiceId | None = None
    speaker: str | None = None
    language: Language = None
    instructions: str = ""  # A hint
    ref_audio: str = ""
    ref_text: str = Field("", max_length=4000)
    response_format: AudioFormat = "wav"
    speed: float = Field(1.0, ge=0.25, le=4)
    sample_rate: int = Field(OUTPUT_RATE, ge=8000, le=48_000)
    seed: int | None = None
    _reference: Audio | None = None

    def known_voice(self, service: Service) -> str:
        service.check_model(self.model)
        service.info.require(Task.SPEAK, "model" if service.info.voices else "voice")
        for name in () if service.info.clones_voices else ("ref_audio", "ref_text"):
            if getattr(self, name):
                raise InvalidRequest(
                    f"`{name}` is not supported: this model clones no voice.", name, "unsupported_parameter"
                )
        if self.voice is None and self.speaker is not None:
            return service.voice(self.speaker, "speaker", self.language)
        return service.voice(voice_name(self.voice), "voice", self.language)

    async def typed(self, service: Service, text: str) -> SpeechRequest:
        service.check_model(self.model)
        service.check_speech_size(text)
        if not text.strip():
            raise InvalidRequest("`input` is empty.", "input")
        voice, attachments = self.known_voice(service), Attachments(service, video_sound=False)
        service.check_speech_size(self.instructions, "instructions")
        if self.ref_audio and not self._reference:  # A socket says many texts in it.
            self._reference = await attachments.voice(self.ref_audio)
        return SpeechRequest(
            text=text,
            voice=voice,
            language=self.language,
            instructions=self.instructions,
            voice_sample=self._reference or service.voice_sample(voice),
            voice_sample_text=self.ref_text,
            seed=self.seed,
        )

    async def pieces(self, events: AsyncIterator[Event]) -> AsyncIterator[bytes]:
        broadcast = Broadcast(self.response_format, self.sample_rate, self.speed)
        async for delta in _sound(events):
            for piece in await asyncio.to_thread(broadcast.add, delta):
                yield piece
        for piece in broadcast.close():
            yield piece

    async def recorded(self, events: AsyncIterator[Event]) -> IO[bytes]:
        return await record(_sound(events), self.response_format, self.sample_rate, self.speed)


class SpeechItem(SpeechOptions):
    input: str

    @property
    def usage(self) -> Json:
        """A voice has no tokens of its own to count."""
        return {"input_tokens": len(self.input), "output_tokens": 0, "total_tokens": len(self.input)}


class _SpeechBody(SpeechItem):
    stream: bool = False
    stream_format: Literal["sse", "audio"] | None = None


@router.post(
    "/v1/audio/speech",
    summary="Read text aloud",
    response_class=Response,
    responses=gives("", EVENTS, "audio/*"),
)
@takes(_SpeechBody)
async def speech(exchange: Current) -> Response:
    service, body = exchange.service, await exchange.read_json(_SpeechBody)
    if "response_format" not in body.model_fields_set:
        body.response_format = service.conventions.speech_format
    _, events = await exchange.start(await body.typed(service, body.input))

    async def payloads() -> AsyncIterator[Json]:
        async for piece in body.pieces(events):
            yield {"type": "speech.audio.delta", "audio": to_base64(piece)}
        yield {"type": "speech.audio.done", "usage": body.usage}

    if body.stream_format == "sse" or (body.stream and not body.stream_format):
        return exchange.event_stream(payloads(), ends_with_done=False)
    media_type = FORMATS[body.response_format].media_type
    # Raw samples have no size to wait for.
    if body.stream_format == "audio" or body.response_format.startswith("pcm"):
        return ByteStream(body.pieces(events), media_type=media_type)
    file = exchange.cleanup.enter_context(await body.recorded(events))
    headers = {"Content-Length": str(file.seek(0, os.SEEK_END))}
    file.seek(0)
    return ByteStream(read_out(file), media_type=media_type, headers=headers)
