"""Decodes one request's media, and holds their total to the limits."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

from antiphon.media.audio import audio_from_array, decode_audio
from antiphon.media.fetch import fetch
from antiphon.media.image import as_pil, decode_image, image_from_pil
from antiphon.media.video import decode_video, video_from_frames
from antiphon.protocol.errors import InvalidRequest, LimitExceeded
from antiphon.protocol.info import Sight, Task
from antiphon.protocol.limits import MAX_DECODED_PIXELS, VOICE_SECONDS
from antiphon.protocol.parts import Audio, Part, Picture, Pixels, Video
from antiphon.server.schemas.fields import blaming
from antiphon.server.service import Service


class Attachments:
    """A source is a URL or a file's bytes. From Python it may also be a path, or already decoded."""

    def __init__(self, service: Service, video_sound: bool | None) -> None:
        """`video_sound` is None where the request leaves it to the server."""
        self._service = service
        self._limits = service.limits
        self._video_sound = video_sound
        self._kinds = Counter[str]()
        self._count = 0
        self._pixels = 0
        self._audio_seconds = 0.0

    def expect(self, count: int) -> None:
        self._count += count
        if self._count > (most := self._limits.max_media_parts):
            raise LimitExceeded(
                f"The request has {self._count} pictures, recordings and videos; the limit is {most}."
            )

    def include(self, parts: Iterable[Part]) -> None:
        """Count the media of earlier turns, which are already decoded."""
        for part in parts:
            self.expect(not isinstance(part, str))
            if isinstance(part, Audio):
                self._count_audio(part)
            elif isinstance(part, Picture):
                self._count_pixels(part.pixels)

    async def audio(self, source: Any) -> Audio:
        self._admit("audio")
        return await self._recording(source)

    async def _recording(self, source: Any) -> Audio:
        self._service.info.require(Task.TRANSCRIBE, None)
        source, most = await self._read(source), self._limits.max_chat_audio_seconds
        if isinstance(source, bytes):
            return self._count_audio(await self._service.decode(decode_audio, source, most))
        if not (isinstance(source, tuple) and len(source) == 2 and isinstance(source[1], Real)):
            raise InvalidRequest("Audio must be a file, or a pair of samples and their rate.")
        return self._count_audio(await self._service.decode(audio_from_array, *source, most))

    async def voice(self, source: Any, param: str = "ref_audio") -> Audio:
        """A recording to imitate."""
        if not self._service.info.clones_voices:
            raise InvalidRequest("This model cannot imitate a voice.", param, "unsupported_parameter")
        with blaming(param):
            sample, (least, most) = await self._recording(source), VOICE_SECONDS
        if not least <= sample.seconds <= most:
            raise InvalidRequest(
                f"`{param}` must last from {least} to {most} s, not {sample.seconds:.2f}.", param
            )
        return sample

    async def picture(self, source: Any, high_detail: bool = False) -> Picture:
        self._admit("image")
        sizes = self._limits.max_image_pixels, self._sight().image_side
        source = await self._read(source)
        if isinstance(source, bytes):
            pixels = await self._service.decode(decode_image, source, *sizes)
        else:
            pixels = await self._service.decode(
                image_from_pil, await self._service.decode(as_pil, source), *sizes
            )
        self._count_pixels(pixels)
        return Picture(pixels, high_detail)

    async def video(self, source: Any) -> Video:
        self._admit("video")
        sight, source = self._sight(), await self._read(source)
        sizes = {"max_frames": sight.video_frames, "max_side": sight.video_side}
        decode: Callable[..., Video] = video_from_frames
        if isinstance(source, bytes):
            usual = self._service.worker.config.mm_processor_kwargs.get("use_audio_in_video", False)
            with_sound = usual if self._video_sound is None else self._video_sound
            decode = partial(decode_video, fps=sight.video_fps, with_sound=with_sound)
        video = await self._service.decode(partial(decode, **sizes), source, self._limits)
        self._count_pixels(*video.frames)
        if video.sound:
            self._count_audio(video.sound)
        return video

    def _admit(self, kind: str) -> None:
        self._kinds[kind] += 1
        if self._kinds[kind] > (most := self._service.worker.config.limit_mm_per_prompt.get(kind, math.inf)):
            raise LimitExceeded(f"The limit for a prompt's {kind} parts is {most} (--limit-mm-per-prompt).")

    def _count_pixels(self, *frames: Pixels) -> None:
        self._pixels += sum(frame.size // 3 for frame in frames)
        if self._pixels > MAX_DECODED_PIXELS:
            raise LimitExceeded(
                f"The pictures and frames are over the limit of {MAX_DECODED_PIXELS:,} pixels in all."
            )

    def _sight(self) -> Sight:
        if not (sight := self._service.info.sight):
            raise InvalidRequest(
                "This model cannot see pictures or video: start the server with --vision-model."
            )
        return self._service.worker.config.narrow(sight)

    def _count_audio(self, audio: Audio) -> Audio:
        self._audio_seconds += audio.seconds
        if self._audio_seconds > (most := self._limits.max_chat_audio_seconds):
            raise LimitExceeded(f"The conversation's recordings are over the limit of {most} seconds in all.")
        return audio

    async def _read(self, source: Any) -> Any:
        if isinstance(source, str):
            return await fetch(source, self._service.access, self._limits.max_body_bytes)
        if not isinstance(source, Path):
            return source
        try:
            return await self._service.decode(source.expanduser().read_bytes)
        except OSError as error:
            raise InvalidRequest(f"{source} could not be read: {error.strerror}.") from error
