"""When a listener first hears something."""

from collections.abc import Iterable

import numpy as np

AUDIBLE = 0.02  # Of full scale: -34 dB.


def first_sound(pieces: Iterable[tuple[float, np.ndarray]], rate: int) -> float:
    """Given (arrival time, samples) pairs, the time at which a player reaches an audible sample.

    Leading silence has to be played too, so sending it early gains nothing.
    """
    clock = float("-inf")
    for arrival, samples in pieces:
        clock = max(clock, arrival)
        loud = np.flatnonzero(np.abs(samples) > AUDIBLE)
        if loud.size:
            return clock + int(loud[0]) / rate
        clock += len(samples) / rate
    raise RuntimeError("The answer held no audible speech.")
