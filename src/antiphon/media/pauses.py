"""Where to cut a recording without cutting a word."""

import numpy as np

from antiphon.protocol.parts import INPUT_RATE, Samples

_FRAME = INPUT_RATE // 50
_PAUSE_FRAMES = 11


def quietest(samples: Samples, start: int, stop: int) -> int:
    """The middle of the quietest fifth of a second between two samples, which are over a second apart."""
    frames = samples[start : stop - (stop - start) % _FRAME].reshape(-1, _FRAME)
    power = np.convolve(np.square(frames).sum(axis=1), np.hanning(_PAUSE_FRAMES), "valid")
    return start + (int(power.argmin()) + _PAUSE_FRAMES // 2) * _FRAME


def middle_pause(samples: Samples) -> int:
    return quietest(samples, len(samples) // 3, len(samples) * 2 // 3)
