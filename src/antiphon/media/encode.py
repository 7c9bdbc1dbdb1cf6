"""Writes mono speech in the formats that clients ask for."""

import io
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import av
import numpy as np

from antiphon.media.convert import check_output_rate, mono_frame
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.parts import OUTPUT_RATE, Samples

_PCM = "pcm_s16le"
_BIT_RATE = 64_000
_MUXER_OPTIONS = {
    "ogg": {"page_duration": "100000"},  # It would hold back a second of sound for each page.
    "wav": {"fflags": "+bitexact"},  # No tags, since clients skip a header of 44 bytes.
}


@dataclass(frozen=True)
class AudioFormat:
    """`muxer` and `codec` are FFmpeg's names."""

    media_type: str
    muxer: str
    codec: str = _PCM


FORMATS = {
    "wav": AudioFormat("audio/wav", "wav"),
    "pcm": AudioFormat("audio/pcm", "s16le"),
    "pcm16": AudioFormat("audio/pcm", "s16le"),
    "flac": AudioFormat("audio/flac", "flac", "flac"),
    "mp3": AudioFormat("audio/mpeg", "mp3", "libmp3lame"),
    "opus": AudioFormat("audio/ogg", "ogg", "libopus"),
    "aac": AudioFormat("audio/aac", "adts", "aac"),
}


class AudioFile:
    """Encodes into a file. If that can seek, its header gives its true length."""

    def __init__(self, file: Any, format: str, rate: int = OUTPUT_RATE) -> None:
        check_output_rate(rate)
        if not (spec := FORMATS.get(format)):
            raise InvalidRequest(f"The audio format must be one of {', '.join(FORMATS)}, not {format!r}.")
        self._file = file
        self._rate = rate
        self.frames = 0
        self._is_closed = False
        options = {"flush_packets": "1"} | _MUXER_OPTIONS.get(spec.muxer, {})
        self._container = av.open(file, "w", spec.muxer, container_options=options)
        # Lossy codecs hold only some rates; PyAV resamples to the stream's.
        codec_rate = min(held for held in av.Codec(spec.codec, "w").audio_rates or [rate] if held >= rate)
        stream = self._container.add_stream(spec.codec, codec_rate, layout="mono", bit_rate=_BIT_RATE)
        assert isinstance(stream, av.AudioStream)
        self._stream = stream
        if spec.codec == _PCM:  # Its header stands without samples.
            self._container.start_encoding()

    def write(self, samples: Samples) -> None:
        if len(samples):
            self._encode(samples)
            self.frames += len(samples)

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        if not self.frames and self._stream.name != _PCM:  # Players refuse a compressed file of no frames.
            self._encode(np.zeros(self._rate // 10, np.float32))
        self._container.mux(self._stream.encode(None))
        self._container.close()

    def finish(self) -> None:
        """Closes it, and leaves the file at its start."""
        self.close()
        self._file.seek(0)

    def _encode(self, samples: Samples) -> None:
        frame = mono_frame(to_pcm16(samples), "s16", self._rate)
        frame.pts = self.frames
        self._container.mux(self._stream.encode(frame))


class StreamEncoder:
    """Encodes piece by piece. The joined results of `write` and `close` are one playable file."""

    def __init__(self, format: str, rate: int = OUTPUT_RATE) -> None:
        self._pending: list[bytes] = []
        # Given nothing to seek in, FFmpeg never goes back to a header that has been sent.
        self._audio = AudioFile(SimpleNamespace(write=self._pending.append), format, rate)

    def write(self, samples: Samples) -> bytes:
        self._audio.write(samples)
        return self._take_pending()

    def close(self) -> bytes:
        self._audio.close()
        return self._take_pending()

    def _take_pending(self) -> bytes:
        data = b"".join(self._pending)
        self._pending.clear()
        return data


def encode_audio(samples: Samples, format: str, rate: int = OUTPUT_RATE) -> bytes:
    audio = AudioFile(file := io.BytesIO(), format, rate)
    audio.write(samples)
    audio.close()
    return file.getvalue()


def to_pcm16(samples: Samples) -> np.ndarray:
    return (np.nan_to_num(samples).clip(-1, 32767 / 32768) * 32768).round().astype("<i2")
