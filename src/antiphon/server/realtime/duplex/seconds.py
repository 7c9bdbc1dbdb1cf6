"""Cuts sound into units. They are the same however the sound was cut, and whenever it came."""

from collections import deque

import numpy as np

from antiphon.media.convert import Converter
from antiphon.protocol.duplex import UNIT_SAMPLES, Unit
from antiphon.protocol.parts import INPUT_RATE, Pixels, Samples

_SPEECH_LEVEL = 0.003
_WAITING_VIEWS = 4  # A camera that sends more than one a second loses the oldest.


def is_loud(samples: Samples) -> bool:
    return bool(len(samples) and np.mean(samples**2) >= _SPEECH_LEVEL**2)


class Seconds:
    def __init__(self) -> None:
        self.views: deque[tuple[Pixels, ...]] = deque(maxlen=_WAITING_VIEWS)
        self._converter = Converter(INPUT_RATE)
        # Under each sample: whether the client called it speech (NaN if it did not say), whether it
        # forced listening, and whether it called it an aside
        self._rows = np.zeros((4, 0), np.float32)
        self._marks = (np.nan, 0.0, 0.0)
        self._had_speech = False

    def add(
        self, samples: Samples, rate: int, is_speech: bool | None, must_listen: bool, is_aside: bool = False
    ) -> list[Unit]:
        self._marks = np.nan if is_speech is None else float(is_speech), float(must_listen), float(is_aside)
        return self._extend(self._converter.write(samples, rate))

    def flush(self) -> list[Unit]:
        """What is left is padded to a unit, if there has been speech since the last flush."""
        units = self._extend(self._converter.close())
        if self._rows.size and ((last := self._take()).is_speech or self._had_speech):
            units.append(last)
        self._had_speech = False
        return units

    def _extend(self, samples: Samples) -> list[Unit]:
        rows = np.stack(np.broadcast_arrays(samples, *self._marks), dtype=np.float32)
        self._rows = np.concatenate([self._rows, rows], axis=1)
        return [self._take() for _ in range(self._rows.shape[1] // UNIT_SAMPLES)]

    def _take(self) -> Unit:
        (samples, called_speech, *others), self._rows = np.split(self._rows, [UNIT_SAMPLES], axis=1)
        is_speech = bool((called_speech == 1).any()) or is_loud(samples[np.isnan(called_speech)])
        self._had_speech |= is_speech
        frames = self.views.popleft() if self.views else ()
        samples = np.pad(samples, (0, UNIT_SAMPLES - len(samples)))
        must_listen, is_aside = np.any(others, 1).tolist()
        return Unit(samples, frames, is_speech, must_listen, is_aside=is_aside)
