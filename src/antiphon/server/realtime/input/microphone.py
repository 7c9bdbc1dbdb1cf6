"""The input audio buffer, and where turns begin and end in it."""

from collections import deque
from collections.abc import Iterator
from typing import Literal

import numpy as np

from antiphon.media.convert import Converter
from antiphon.media.voice_activity import FRAME, VoiceActivity
from antiphon.protocol.parts import INPUT_RATE, Audio, Samples
from antiphon.server.realtime.settings import MAX_PADDING_MS, TurnDetection

SAMPLES_A_MS = INPUT_RATE // 1000
# A pause has "lasted" when it is long enough to end the turn. One that is "stopped" cannot go on.
Change = Literal["started", "continued", "paused", "resumed", "lasted", "stopped"]
_SHORTEST_SPEECH = 3 * FRAME  # A click is shorter.
_LONGEST_BACKCHANNEL = 25 * FRAME  # Speech has "continued" when there is more of it than an "mm-hm" takes.
_GOES_ON = 0.7  # Once speech has begun, this share of the threshold is enough.
_BYTES = 4  # A sample


class Microphone:
    """Positions count samples from the session's start, so they do not depend on how the sound was cut."""

    def __init__(self, most_seconds: int) -> None:
        self.start = self.judged = 0  # Of the buffer, and how far the detector has come
        self.turn_start: int | None = None
        self.pause: int | None = None  # Where the silence that may end the turn began
        self.patience_ms = 0  # If set once a pause has lasted, the silence that is waited for instead
        self._voiced = 0  # Samples of speech in the turn
        self._most = most_seconds * INPUT_RATE
        self._buffer = bytearray()
        self._converter = Converter(INPUT_RATE)
        self._activity = VoiceActivity()
        self._chances: deque[float] = deque()  # Of speech, in the frames after `judged`

    @property
    def end(self) -> int:
        return self.start + len(self._buffer) // _BYTES

    @property
    def seconds(self) -> float:
        return (self.end - self.start) / INPUT_RATE

    def add(self, samples: Samples, rate: int, detection: TurnDetection | None) -> Iterator[Change]:
        """The caller ends a turn with `clear`. It may wait between changes, and the buffer be emptied."""
        self._buffer += self._converter.write(samples, rate).tobytes()
        if not detection:
            self.judged, self.turn_start, self.pause = self.end, None, None
            self._chances.clear()
            self._drop(max(self.start, self.end - self._most))
            return
        start = self.judged + FRAME * len(self._chances)
        frames = self.slice(start, self.end - (self.end - start) % FRAME)
        self._chances.extend(self._activity(frames) if len(frames) else ())
        while self._chances:
            chance = self._chances.popleft()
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
        self._chances.clear()
        self.clear(self.end)

    def clear(self, until: int) -> None:
        self._drop(until)
        self.judged, self.turn_start, self.pause = until, None, None
        self.patience_ms = self._voiced = 0

    def _await_speech(self, chance: float, detection: TurnDetection) -> Iterator[Change]:
        self._voiced = self._voiced + FRAME if chance >= detection.threshold else 0
        onset = self.judged - self._voiced
        self._drop(max(self.start, onset - MAX_PADDING_MS * SAMPLES_A_MS))
        if self._voiced >= _SHORTEST_SPEECH:
            self.turn_start = max(self.start, onset - detection.prefix_padding_ms * SAMPLES_A_MS)
            yield "started"

    def _follow(self, chance: float, detection: TurnDetection) -> Iterator[Change]:
        is_silent = chance < _GOES_ON * detection.threshold
        self._voiced += 0 if is_silent else FRAME
        if is_silent == (self.pause is None):
            self.pause, self.patience_ms = self.judged - FRAME if is_silent else None, 0
            yield "paused" if is_silent else "resumed"
        if not is_silent and self._voiced == _LONGEST_BACKCHANNEL:
            yield "continued"
        enough = (self.patience_ms or detection.silence_ms) * SAMPLES_A_MS
        if self.turn_start is not None and self.judged + FRAME - self.turn_start > self._most:
            yield "stopped"
        elif self.pause is not None and self.judged - self.pause >= enough:
            yield "stopped" if self.patience_ms else "lasted"

    def slice(self, start: int, end: int) -> Samples:
        return np.frombuffer(
            self._buffer[_BYTES * (start - self.start) : _BYTES * (end - self.start)], np.float32
        )

    def _drop(self, until: int) -> None:
        del self._buffer[: _BYTES * (until - self.start)]
        self.start = until
