"""Chooses the stretches of a recording to transcribe: those with speech, cut at pauses."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

import numpy as np

from antiphon.plugin import INPUT_RATE, VAD_FRAME, Samples, VoiceActivity

WINDOW = 30 * INPUT_RATE
_SPEECH_CHANCE = 0.3
_SHORTEST_SPEECH = 3  # Frames
_MARGIN = int(0.6 * INPUT_RATE)  # Kept around speech, for soft beginnings and endings
_QUIET, _LOUD = 0.05, 1.5


@dataclass(frozen=True)
class Piece:
    start: int
    samples: Samples
    speech_end: int  # Like `start`, a sample of the whole recording

    @property
    def end(self) -> int:
        return self.start + len(self.samples)


def _level(samples: Samples) -> Samples:
    """Ordinary loudness is left exactly as it is. A click does not count as loudness."""
    peak = float(np.quantile(np.abs(samples), 0.999))
    if _QUIET <= peak <= _LOUD or peak < 1e-7:
        return samples
    return np.clip(samples * np.float32(0.3 / peak), -1, 1)


def _look(recording: Samples, start: int, trim: bool) -> Piece | int:
    """The speech in the window at `start`, or else where to look next."""
    samples = _level(recording[start : start + WINDOW])
    chances = VoiceActivity()(samples)
    lasting = np.convolve(chances > _SPEECH_CHANCE, np.ones(_SHORTEST_SPEECH)) >= _SHORTEST_SPEECH
    speech = np.flatnonzero(lasting)
    is_last = start + WINDOW >= len(recording)
    if not len(speech):
        return len(recording) if is_last else start + WINDOW - _MARGIN
    if not trim and len(recording) <= WINDOW:
        return Piece(start, samples, start + (speech[-1] + 1) * VAD_FRAME)
    lead = max(0, int(speech[0] + 1 - _SHORTEST_SPEECH) * VAD_FRAME - _MARGIN)
    if lead > INPUT_RATE and not is_last:
        return start + lead
    cut = len(samples)
    if not is_last:  # End at the clearest pause of the last third.
        calm = np.convolve(chances, np.hanning(11), "same")
        earliest = len(chances) * 2 // 3
        cut = (earliest + int(calm[earliest:-5].argmin())) * VAD_FRAME
    speech_end = min(cut, (speech[speech * VAD_FRAME < cut][-1] + 1) * VAD_FRAME)
    return Piece(start + lead, samples[lead : min(cut, speech_end + _MARGIN)], start + speech_end)


async def pieces(recording: Samples, start: int, trim: bool) -> AsyncIterator[Piece]:
    """A window's worth of speech at a time. Without `trim`, a short recording stays whole."""
    while start < len(recording):  # A thread gets one window, so that a long silence can be cancelled.
        found = await asyncio.to_thread(_look, recording, start, trim)
        if isinstance(found, Piece):
            yield found
        start = found.end if isinstance(found, Piece) else found
