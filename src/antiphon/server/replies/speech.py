"""A model's audio, as the bytes that a client asked for."""

import asyncio
import base64
import io
import tempfile
from collections import deque
from collections.abc import AsyncIterator
from contextlib import ExitStack
from typing import IO

from antiphon.media.convert import Converter
from antiphon.media.encode import AudioFile, StreamEncoder
from antiphon.protocol.errors import AntiphonError
from antiphon.protocol.events import AudioDelta
from antiphon.protocol.parts import OUTPUT_RATE, Samples

# Clients join base64 pieces before decoding, and padding in the middle would end the sound there.
# Six bytes are whole in both base64 and 16-bit samples.
_GRAIN = 6
_PIECE_BYTES = 4000 * _GRAIN  # Some HTTP libraries refuse long lines.
_SPOOL_BYTES = 8 * 2**20


def to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


class Recording:
    """Gathers an answer's audio into whole files."""

    def __init__(self, format: str) -> None:
        self._format = format
        self._converter = Converter()
        self._parts: deque[Samples] = deque()

    def add(self, delta: AudioDelta) -> None:
        self._parts.append(self._converter.write(delta.samples, delta.rate))

    def take(self, is_last: bool = True) -> tuple[bytes, dict[str, str | int]]:
        """A file of what came since the last one, and vLLM-Omni's description of it."""
        audio = AudioFile(file := io.BytesIO(), self._format)
        while self._parts:
            audio.write(self._parts.popleft())
        if is_last:
            audio.write(self._converter.close())
        audio.finish()
        facts = {"sample_rate_hz": OUTPUT_RATE, "frame_count": audio.frames, "channels": 1}
        return file.getvalue(), {"format": self._format, **facts}


async def record(deltas: AsyncIterator[AudioDelta], format: str, rate: int, speed: float) -> IO[bytes]:
    """A whole file, for the caller to close. A long one is on disk: slow speech can last for hours."""
    with ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.SpooledTemporaryFile(_SPOOL_BYTES))
        audio, converter = AudioFile(file, format, rate), Converter(rate, speed)

        def write(delta: AudioDelta | None) -> None:
            audio.write(converter.write(delta.samples, delta.rate) if delta else converter.close())
            if not delta:
                audio.finish()

        try:
            async for delta in deltas:
                await asyncio.to_thread(write, delta)
            await asyncio.to_thread(write, None)
        except OSError as error:
            raise AntiphonError(
                f"The speech could not be put in a temporary file: {error.strerror}."
            ) from error
        on_failure.pop_all()
    return file


async def read_out(file: IO[bytes]) -> AsyncIterator[bytes]:
    """In pieces that join in base64 too."""
    while piece := file.read(16 * _PIECE_BYTES):
        yield piece


class Broadcast:
    """One file, sent in pieces as its audio arrives."""

    def __init__(self, format: str, rate: int = OUTPUT_RATE, speed: float = 1.0) -> None:
        self._converter = Converter(rate, speed)
        self._encoder = StreamEncoder(format, rate)
        self._held = b""

    def add(self, delta: AudioDelta) -> list[bytes]:
        data = self._held + self._encoder.write(self._converter.write(delta.samples, delta.rate))
        whole = len(data) - len(data) % _GRAIN
        self._held = data[whole:]
        return [data[start : min(start + _PIECE_BYTES, whole)] for start in range(0, whole, _PIECE_BYTES)]

    def close(self) -> list[bytes]:
        data = self._held + self._encoder.write(self._converter.close()) + self._encoder.close()
        return [data] if data else []
