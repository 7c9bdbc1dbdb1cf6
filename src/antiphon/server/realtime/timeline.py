"""Which words of an answer had been spoken at a given moment of its audio."""

import math
import re
from bisect import bisect_right

_WIDE = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # Each character is a syllable.
_WORD = re.compile(rf"\s*(?:[{_WIDE}]|[^\s{_WIDE}]+)[^\w\s]*")
_SECONDS = [  # How long each takes to say
    (re.compile(pattern), seconds)
    for pattern, seconds in [
        (r"[^\W_]", 0.06),
        (r"\d", 0.25),
        (f"[{_WIDE}]", 0.15),
        (r"\S+", 0.05),
        (r"[,;:，、；：]\W*$", 0.2),
        (r"[.!?。！？]\W*$", 0.3),
    ]
]


def _duration(word: str) -> float:
    return sum(seconds * len(pattern.findall(word)) for pattern, seconds in _SECONDS)


class Timeline:
    """Exact where the model says what a sound completes. In between, words share the time by length."""

    def __init__(self, awaits_acknowledgement: bool = False) -> None:
        self.seconds = 0.0  # Of audio sent
        self.acknowledged = 0.0 if awaits_acknowledgement else math.inf  # What counts as played
        self._marks = [(0.0, 0)]  # Moments, and the characters that had been spoken by each

    def mark(self, seconds: float, more_chars: int) -> None:
        self._marks.append((seconds, self._marks[-1][1] + more_chars))

    def end(self, text: str) -> None:
        """All of `text` has been spoken."""
        self._marks = [*(mark for mark in self._marks if mark[0] < self.seconds), (self.seconds, len(text))]

    def cut(self, text: str, seconds: float) -> str:
        """End the audio here, and return the words that were at least half spoken."""
        self.seconds = min(seconds, self.seconds)
        index = max(1, bisect_right(self._marks, self.seconds, key=lambda mark: mark[0]))
        (began, end), (ended, last) = self._marks[index - 1], (*self._marks, (None, None))[index]
        words = _WORD.findall(text[end:last])
        left = self.seconds - began
        if ended is not None:
            left *= sum(map(_duration, words)) / (ended - began)
        for word in words:
            if left <= _duration(word.rstrip(".,;:!?")) / 2:
                break
            left -= _duration(word)
            end += len(word)
        heard = text[:end] if self.seconds else ""
        self.end(heard)
        return heard
