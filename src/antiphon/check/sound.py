"""Measures when a listener hears something, and when nothing."""

from collections.abc import Sequence

import numpy as np

from antiphon.protocol.parts import INPUT_RATE, Samples

_FRAME = INPUT_RATE // 50
_AUDIBLE = 0.02  # Of the loudest frame: -34 dB


def starvation(pieces: Sequence[tuple[float, float]]) -> float:
    """Seconds that a player waits in all, if it starts with the first (arrival, length) piece."""
    waited, clock = 0.0, pieces[0][0] if pieces else 0.0
    for arrival, seconds in pieces:
        waited += max(0.0, arrival - clock)
        clock = max(clock, arrival) + seconds
    return waited


def _audible_frames(samples: Samples) -> np.ndarray:
    levels = np.pad(samples, (0, -len(samples) % _FRAME)).reshape(-1, _FRAME).std(axis=1)
    return np.flatnonzero(levels > _AUDIBLE * levels.max(initial=0))


def longest_silence(samples: Samples) -> float:
    """In seconds. The two ends count, since a voice that fails to stop may run on in silence."""
    edges = np.concatenate([[-1], _audible_frames(samples), [-(-len(samples) // _FRAME)]])
    return float(np.diff(edges).max() - 1) * _FRAME / INPUT_RATE


def end_of_sound(samples: Samples) -> int:
    return (int(_audible_frames(samples).max(initial=-1)) + 1) * _FRAME
