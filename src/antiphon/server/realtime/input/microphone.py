"""The input audio buffer, and where turns begin and end in it."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from antiphon.media.convert import Converter
from antiphon.media.voice_activity import FRAME, VoiceActivity
from antiphon.protocol.parts import INPUT_RATE, Audio, Samples
from antiphon.server.realtime.settings import MAX_PADDING_MS, TurnDetection

SAMPLES_A_MS = INPUT_RATE // 1000
Change = Literal["started", "paused", "resumed", "stopped"]
_SHORTEST_SPEECH = 3 * FRAME  # A click is shorter.
_GOES_ON = 0.7  # Once speech has begun, this share of the threshold is enough.
_BYTES = 4  # A sample


class Microphone:
    """Positions count samples from the session's start, so they do not depend on how the sound was cut."""

    def __init__(self, most_seconds: int) -> None:
        self.start = self.judged = 0  # Of the buffer, and how far the detector has come
        self.turn_start: int | None = None
        self.pause: int | None = None  # Where the silence that may end the turn began
        self._most = most_seconds * INPUT_RATE
        self._buffer = bytearray()
        self._converter = Converter(INPUT_RATE)
        self._activity = VoiceActivity()
        self._voiced = 0

    @property
    def end(self) -> int:
        return self.start + len(self._buffer) // _BYTES

    @property
    def seconds(self) -> float:
        return (self.end - self.start) / INPUT_RATE

    def add(self, samples: Samples, rate: int, detection: TurnDetection | None) -> Iterator[Change]:
        """After "stopped", the caller takes the turn and calls `clear` before it reads on."""
        self._buffer += self._converter.write(samples, rate).tobytes()
        if not detection:
            self.judged, self.turn_start, self.pause = self.end, None, None
            self._drop(max(self.start, self.end - self._most))
            return
        frames = self.slice(self.judged, self.end - (self.end - self.judged) % FRAME)
        for chance in self._activity(frames) if len(frames) else ():
            self.judged += FRAME
            yield from (
                self._await_speech(chance, detection)
                if self.turn_start is None
                else self._follow(chance, detection)
            )

    def turn(self) -> Audio:
        """The speech, without the closing silence: it is the same however much of that has come."""
        assert self.turn_start is not None
        return Audio(self.slice(self.turn_start, self.judged if self.pause is None else self.pause + FRAME))

    def everything(self) -> Audio:
        self._buffer += self._converter.close().tobytes()
        return Audio(self.slice(self.start if self.turn_start is None else self.turn_start, self.end))

    def empty(self) -> None:
        self._buffer += self._converter.close().tobytes()
        self.clear(self.end)

    def clear(self, until: int) -> None:
        self._drop(until)
        self.judged, self.turn_start, self.pause, self._voiced = until, None, None, 0

    def _await_speech(self, chance: float, detection: TurnDetection) -> Iterator[Change]:
        self._voiced = self._voiced + FRAME if chance >= detection.threshold else 0
        onset = self.judged - self._voiced
        self._drop(max(self.start, onset - MAX_PADDING_MS * SAMPLES_A_MS))
        if self._voiced >= _SHORTEST_SPEECH:
            self.turn_start = max(self.start, onset - detection.prefix_padding_ms * SAMPLES_A_MS)
            yield "started"

    def _follow(self, chance: float, detection: TurnDetection) -> Iterator[Change]:
        assert self.turn_start is not None
        is_silent = chance < _GOES_ON * detection.threshold
        if is_silent == (self.pause is None):
            self.pause = self.judged - FRAME if is_silent else None
            yield "paused" if is_silent else "resumed"
        is_over = self.pause is not None and self.judged - self.pause >= detection.silence_ms * SAMPLES_A_MS
        if is_over or self.judged + FRAME - self.turn_start > self._most:
            yield "stopped"

    def slice(self, start: int, end: int) -> Samples:
        return np.frombuffer(
            self._buffer[_BYTES * (start - self.start) : _BYTES * (end - self.start)], np.float32
        )

    def _drop(self, until: int) -> None:
        del self._buffer[: _BYTES * (until - self.start)]
        self.start = until
