"""Each character is a tone of its own pitch."""

import numpy as np

SECONDS = 0.1
_LOWEST, _STEP = 200, 20  # Hertz


def sounded(text, rate, loudness=0.5):
    times = np.arange(round(SECONDS * rate)) / rate
    tones = [np.sin(2 * np.pi * (_LOWEST + _STEP * ord(each)) * times) for each in text]
    return (loudness * np.concatenate([[], *tones])).astype(np.float32)


def character(samples, rate):
    """Empty for silence."""
    if np.sqrt(np.mean(samples**2)) < 0.02:
        return ""
    pitch = np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)
    return chr(round((pitch - _LOWEST) / _STEP))


def read(samples, rate):
    size = round(SECONDS * rate)
    return "".join(
        character(samples[at : at + size], rate) for at in range(0, len(samples) - size // 2, size)
    )
