"""Writes mono speech in the formats that clients ask for."""

import io
import struct
from dataclasses import dataclass
from types import SimpleNamespace
from typing import IO, Any

import av
import numpy as np

from antiphon.media.convert import Converter, check_output_rate, mono_frame
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.parts import OUTPUT_RATE, Samples

__all__ = ["FORMATS", "AudioEncoder", "AudioFile", "AudioFormat", "Converter", "encode_audio"]


@dataclass(frozen=True)
class AudioFormat:
    """`muxer` and `codec` are FFmpeg's names; plain PCM needs neither."""

    media_type: str
    muxer: str = ""
    codec: str = ""


FORMATS = {
    "wav": AudioFormat("audio/wav"),
    "pcm": AudioFormat("audio/pcm"),
    "pcm16": AudioFormat("audio/pcm"),
    "flac": AudioFormat("audio/flac", "flac", "flac"),
    "mp3": AudioFormat("audio/mpeg", "mp3", "libmp3lame"),
    "opus": AudioFormat("audio/ogg", "ogg", "libopus"),
    "aac": AudioFormat("audio/aac", "adts", "aac"),
}

_OPEN_ENDED = 0xFFFFFFFF
_BIT_RATE = 64_000
_MUXER_OPTIONS = {"ogg": {"page_duration": "100000"}}  # It would hold back a second of sound for each page.


class AudioEncoder:
    """Encodes piece by piece. The joined results of `write` and `close` are one playable file."""

    def __init__(self, format: str, rate: int = OUTPUT_RATE) -> None:
        spec = _look_up(format, rate)
        self._pending = [_wav_header(rate, _OPEN_ENDED)] if format == "wav" else []
        # Given nothing to seek in, FFmpeg never goes back to a header that has been sent.
        pipe = SimpleNamespace(write=self._pending.append)
        self._compressor = _Compressor(pipe, spec, rate) if spec.codec else None

    def write(self, samples: Samples) -> bytes:
        if self._compressor:
            self._compressor.write(samples)
        else:
            self._pending.append(to_pcm16(samples).tobytes())
        return self._take_pending()

    def close(self) -> bytes:
        if self._compressor:
            self._compressor.close()
            self._compressor = None
        return self._take_pending()

    def _take_pending(self) -> bytes:
        data = b"".join(self._pending)
        self._pending.clear()
        return data


class AudioFile:
    """Encodes into a file that can seek, so that its header gives its true length."""

    def __init__(self, file: IO[bytes], format: str, rate: int = OUTPUT_RATE) -> None:
        spec = _look_up(format, rate)
        self.frames = 0
        self._file, self._rate, self._is_wav = file, rate, format == "wav"
        self._compressor = _Compressor(file, spec, rate) if spec.codec else None
        if self._is_wav:
            file.write(_wav_header(rate, 0))

    def write(self, samples: Samples) -> None:
        self.frames += len(samples)
        if self._compressor:
            self._compressor.write(samples)
        else:
            self._file.write(to_pcm16(samples).tobytes())

    def finish(self) -> None:
        """Leaves the file at its start."""
        if self._compressor:
            self._compressor.close()
        elif self._is_wav:
            self._file.seek(0)
            self._file.write(_wav_header(self._rate, 2 * self.frames))
        self._file.seek(0)


def encode_audio(samples: Samples, format: str, rate: int = OUTPUT_RATE) -> bytes:
    audio = AudioFile(file := io.BytesIO(), format, rate)
    audio.write(samples)
    audio.finish()
    return file.getvalue()


class _Compressor:
    def __init__(self, file: Any, spec: AudioFormat, rate: int) -> None:
        self._rate = rate
        self._written = 0
        options = {"flush_packets": "1"} | _MUXER_OPTIONS.get(spec.muxer, {})
        self._container = av.open(file, "w", spec.muxer, container_options=options)
        # Lossy codecs hold only some rates; PyAV resamples to the stream's.
        codec_rate = min(held for held in av.Codec(spec.codec, "w").audio_rates or [rate] if held >= rate)
        stream = self._container.add_stream(spec.codec, codec_rate, layout="mono", bit_rate=_BIT_RATE)
        assert isinstance(stream, av.AudioStream)
        self._stream = stream

    def write(self, samples: Samples) -> None:
        if len(samples):
            frame = mono_frame(to_pcm16(samples), "s16", self._rate)
            frame.pts = self._written
            self._written += len(samples)
            self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        if not self._written:  # Players refuse a compressed file that has no frames.
            self.write(np.zeros(self._rate // 10, np.float32))
        self._container.mux(self._stream.encode(None))
        self._container.close()


def _look_up(format: str, rate: int) -> AudioFormat:
    check_output_rate(rate)
    if format not in FORMATS:
        raise InvalidRequest(f"The audio format must be one of {', '.join(FORMATS)}, not {format!r}.")
    return FORMATS[format]


def to_pcm16(samples: Samples) -> np.ndarray:
    return (np.nan_to_num(samples).clip(-1, 32767 / 32768) * 32768).round().astype("<i2")


def _wav_header(rate: int, data_size: int) -> bytes:
    mono_pcm16 = struct.pack("<IHHIIHH", 16, 1, 1, rate, 2 * rate, 2, 16)
    riff, data = (struct.pack("<I", min(size, _OPEN_ENDED)) for size in (data_size + 36, data_size))
    return b"RIFF" + riff + b"WAVEfmt " + mono_pcm16 + b"data" + data
