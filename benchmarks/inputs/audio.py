"""Test speech and its formats, apart from the server's media code so that a fault there shows."""

import argparse
import functools
import io
import wave
from pathlib import Path

import av
import numpy as np
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig

from benchmarks.harness.cache import cached, digest

RATE = 16_000
SPEECH_RATE = 24_000  # Of OpenAI's pcm16.
DEFAULT_MEDIA = Path("../shared/media")


def add_media_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--media", type=Path, default=DEFAULT_MEDIA, help="folder of the real recordings")


def decode(data: bytes) -> np.ndarray:
    """Any audio file as mono float32 at `RATE`."""
    resampler = av.AudioResampler(format="s16", layout="mono", rate=RATE)
    with av.open(io.BytesIO(data)) as container:
        frames = [out for frame in (*container.decode(audio=0), None) for out in resampler.resample(frame)]
    return from_pcm16(b"".join(frame.to_ndarray().tobytes() for frame in frames))


def from_pcm16(data: bytes) -> np.ndarray:
    return np.frombuffer(data, "<i2").astype(np.float32) / 32768


def to_pcm16(samples: np.ndarray) -> bytes:
    return np.clip(np.rint(samples * 32768), -32768, 32767).astype("<i2").tobytes()


def to_wav(samples: np.ndarray, rate: int = RATE) -> bytes:
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setnchannels(1)
        file.setsampwidth(2)
        file.setframerate(rate)
        file.writeframes(to_pcm16(samples))
    return buffer.getvalue()


@functools.cache
def load_voice(name: str) -> PiperVoice:
    locale, speaker, quality = name.split("-")
    stem = f"{locale.partition('_')[0]}/{locale}/{speaker}/{quality}/{name}"
    model, config = (hf_hub_download("rhasspy/piper-voices", stem + end) for end in (".onnx", ".onnx.json"))
    return PiperVoice.load(model, config)


def synthesise(text: str, voice: str, speed: float = 1.0) -> np.ndarray:
    """`text` spoken at `RATE`. Piper's noise is off, so every run makes the same clip."""

    def write(path: Path) -> None:
        piper = load_voice(voice)
        rate = piper.config.sample_rate
        length = piper.config.length_scale / speed
        config = SynthesisConfig(length_scale=length, noise_scale=0.0, noise_w_scale=0.0, volume=0.7)
        pause = np.zeros(rate // 4, np.float32)
        sentences = [chunk.audio_float_array for chunk in piper.synthesize(text, config)]
        pieces = [piece for sentence in sentences for piece in (sentence, pause)][:-1]
        path.write_bytes(to_wav(np.concatenate(pieces), rate))

    return decode(cached(f"speech/{digest(f'{voice} {speed} {text}'.encode())}.wav", write).read_bytes())
