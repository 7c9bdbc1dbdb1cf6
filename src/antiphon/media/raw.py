"""Sound with no header, as live conversations carry it: 16-bit PCM and G.711."""

from typing import Literal

import av
import numpy as np

from antiphon.media.convert import mono_frame
from antiphon.media.encode import to_pcm16
from antiphon.protocol.parts import Samples

Encoding = Literal["audio/pcm", "audio/pcmu", "audio/pcma"]
G711_RATE = 8000
_G711: dict[str, Literal["pcm_mulaw", "pcm_alaw"]] = {"audio/pcmu": "pcm_mulaw", "audio/pcma": "pcm_alaw"}


def _codec(encoding: Encoding, mode: Literal["r", "w"]) -> av.AudioCodecContext:
    codec = av.CodecContext.create(_G711[encoding], mode)
    codec.sample_rate, codec.layout, codec.format = G711_RATE, "mono", "s16"
    return codec


def decode_raw(data: bytes, encoding: Encoding) -> Samples:
    """A trailing half sample is ignored."""
    if encoding in _G711 and data:
        frames = _codec(encoding, "r").decode(av.Packet(data))
        data = b"".join(frame.to_ndarray().tobytes() for frame in frames)
    return np.frombuffer(data, "<i2", len(data) // 2) / np.float32(32768)


def encode_raw(samples: Samples, encoding: Encoding) -> bytes:
    pcm = to_pcm16(samples)
    if encoding in _G711 and len(pcm):
        return b"".join(map(bytes, _codec(encoding, "w").encode(mono_frame(pcm, "s16", G711_RATE))))
    return pcm.tobytes()
