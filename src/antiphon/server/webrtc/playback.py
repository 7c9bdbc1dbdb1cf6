"""A call's outgoing audio. The server plays each answer at its natural pace, so it knows what was heard."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np
from aiortc import MediaStreamTrack
from av import AudioFrame

from antiphon.media.raw import encode_raw
from antiphon.protocol.parts import Samples

_RATE = 48_000  # Opus's own
_FRAME = _RATE // 50
_SAMPLE_BYTES = 2
_MOST_QUEUED = 10 * _RATE * _SAMPLE_BYTES  # Beyond this, the model waits.
_MOST_LATE = 0.2  # Seconds. After a longer stall, a burst would only overflow the listener's buffer.


@dataclass(eq=False)
class _QueuedAnswer:
    response_id: str
    item_id: str
    queued: bytearray = field(default_factory=bytearray)
    played: int = 0  # Bytes
    has_ended: bool = False


class Playback(MediaStreamTrack):
    """Answers play one after another, with silence between them."""

    kind = "audio"
    rate = _RATE

    def __init__(self, announce: Callable[[str, str], None]) -> None:
        """`announce` takes what happened to the buffer, and to which response."""
        super().__init__()
        self._announce = announce
        self._answers: deque[_QueuedAnswer] = deque()
        self._sent = 0
        self._due = 0.0
        self._moved = asyncio.Event()

    async def play(self, response_id: str, item_id: str, samples: Samples) -> None:
        if not (answer := self._find(response_id)):
            self._answers.append(answer := _QueuedAnswer(response_id, item_id))
        answer.queued += encode_raw(samples, "audio/pcm")
        while answer in self._answers and self._is_full(answer):
            self._moved.clear()
            await self._moved.wait()

    def end(self, response_id: str) -> None:
        if answer := self._find(response_id):
            answer.has_ended = True

    def cut(self) -> dict[str, float]:
        answers, self._answers = self._answers, deque()
        self._moved.set()
        for answer in answers:
            self._announce("cleared", answer.response_id)
        return {answer.item_id: answer.played / _SAMPLE_BYTES / _RATE for answer in answers}

    async def recv(self) -> AudioFrame:
        self._due = max(self._due + _FRAME / _RATE, time.monotonic() - _MOST_LATE)
        await asyncio.sleep(self._due - time.monotonic())
        samples = np.frombuffer(self._take().ljust(_FRAME * _SAMPLE_BYTES, b"\0"), "<i2")
        frame = AudioFrame.from_ndarray(samples[None], layout="mono")
        frame.sample_rate, frame.time_base, frame.pts = _RATE, Fraction(1, _RATE), self._sent
        self._sent += _FRAME
        return frame

    def _find(self, response_id: str) -> _QueuedAnswer | None:
        return next((answer for answer in self._answers if answer.response_id == response_id), None)

    def _is_full(self, answer: _QueuedAnswer) -> bool:
        """The one that is playing never waits for those behind it."""
        counted = [answer] if answer is self._answers[0] else self._answers
        return sum(len(each.queued) for each in counted) > _MOST_QUEUED

    def _take(self) -> bytes:
        if not self._answers:
            return b""
        answer, size = self._answers[0], _FRAME * _SAMPLE_BYTES
        if len(answer.queued) < size and not answer.has_ended:
            return b""  # Padding a part of a frame would put a click inside a word.
        if not answer.played:
            self._announce("started", answer.response_id)
        data = bytes(answer.queued[:size])
        del answer.queued[:size]
        answer.played += len(data)
        if answer.has_ended and not answer.queued:
            self._announce("stopped", self._answers.popleft().response_id)
        self._moved.set()
        return data
