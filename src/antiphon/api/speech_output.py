"""A model's audio, as the bytes that a client asked for."""

import base64

import numpy as np

from antiphon.media.convert import Converter
from antiphon.media.encode import AudioEncoder, encode_audio
from antiphon.types.events import AudioDelta
from antiphon.types.parts import OUTPUT_RATE, Samples

# Clients join base64 pieces before decoding, and padding in the middle would end the sound there.
# Six bytes are whole in both base64 and 16-bit samples.
_GRAIN = 6
_PIECE_BYTES = 4000 * _GRAIN  # Some HTTP libraries refuse long lines.


def to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


class Recording:
    """Gathers audio into whole files."""

    def __init__(self, format: str, rate: int = OUTPUT_RATE, speed: float = 1.0) -> None:
        self._format = format
        self._rate = rate
        self._converter = Converter(rate, speed)
        self._parts: list[Samples] = []

    def add(self, delta: AudioDelta) -> None:
        self._parts.append(self._converter.write(delta.samples, delta.rate))

    def take(self, is_last: bool = True) -> tuple[bytes, dict[str, str | int]]:
        """A file of what came since the last one, and vLLM-Omni's description of it."""
        samples = np.concatenate([*self._parts, self._converter.close()] if is_last else self._parts)
        self._parts.clear()
        facts = {
            "format": self._format,
            "sample_rate_hz": self._rate,
            "frame_count": len(samples),
            "channels": 1,
        }
        return encode_audio(samples, self._format, self._rate), facts  # type: ignore[return-value]


class Broadcast:
    """One file, sent in pieces as its audio arrives."""

    def __init__(self, format: str, rate: int = OUTPUT_RATE, speed: float = 1.0) -> None:
        self._converter = Converter(rate, speed)
        self._encoder = AudioEncoder(format, rate)
        self._held = b""

    def add(self, delta: AudioDelta) -> list[bytes]:
        data = self._held + self._encoder.write(self._converter.write(delta.samples, delta.rate))
        whole = len(data) - len(data) % _GRAIN
        self._held = data[whole:]
        return [data[start : min(start + _PIECE_BYTES, whole)] for start in range(0, whole, _PIECE_BYTES)]

    def close(self) -> list[bytes]:
        data = self._held + self._encoder.write(self._converter.close()) + self._encoder.close()
        return [data] if data else []
