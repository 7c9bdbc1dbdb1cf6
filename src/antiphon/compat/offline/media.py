"""A prompt's `multi_modal_data`, in each of the forms that vLLM's scripts give it."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from pydantic import ConfigDict

from antiphon.protocol.parts import INPUT_RATE, Media, Video
from antiphon.server.schemas.attachments import Attachments
from antiphon.server.schemas.fields import Fields

_SCHEMES = ("data:", "file:", "http:", "https:")


def each(kind: str, value: Any) -> list[Any]:
    """A list holds several items, unless it is one video's frames, or samples or frames and their rate."""
    if not isinstance(value, list | tuple):
        value = [] if value is None else [value]
    elif kind == "video" and any(
        hasattr(item, "getbands") or getattr(item, "ndim", 0) == 3 for item in value
    ):
        value = [value]
    elif value and isinstance(value[-1], {"audio": Real, "video": Mapping}.get(kind, ())):
        value = [tuple(value)]
    if kind == "audio":
        value = [(item, INPUT_RATE) if hasattr(item, "ndim") else item for item in value]
    return [Path(item) if isinstance(item, str) and not item.startswith(_SCHEMES) else item for item in value]


async def _video(attachments: Attachments, source: Any) -> Video:
    is_described = isinstance(source, tuple) and len(source) == 2 and isinstance(source[1], Mapping)
    frames, facts = source if is_described else (source, dict[str, Any]())
    video, seconds = await attachments.video(frames), facts.get("duration")
    return (
        replace(video, seconds=float(seconds)) if isinstance(seconds, int | float) and seconds > 0 else video
    )


class MediaData(Fields):
    model_config = ConfigDict(extra="forbid")

    image: Any = None
    img2img: Any = None
    video: Any = None
    audio: Any = None

    async def parts(self, attachments: Attachments, has_sound_tracks: bool = False) -> tuple[Media, ...]:
        """With `has_sound_tracks`, the last recordings belong to the videos that were given as frames."""
        images = [*each("image", self.img2img), *each("image", self.image)]
        films, recordings = each("video", self.video), each("audio", self.audio)
        attachments.expect(len(images) + len(films) + len(recordings))
        pictures = [await attachments.picture(source) for source in images]
        videos = [await _video(attachments, source) for source in films]
        sounds = [await attachments.audio(source) for source in recordings]
        for index in reversed(range(len(films))):
            if has_sound_tracks and sounds and not isinstance(films[index], str | bytes | Path):
                videos[index] = replace(videos[index], sound=sounds.pop())
        return *pictures, *videos, *sounds
