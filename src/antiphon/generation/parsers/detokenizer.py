"""Turns tokens' bytes into text as they arrive, up to the first stop string."""

import codecs
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from antiphon.protocol.events import Logprob


class Detokenizer:
    """Holds back what may yet become a stop string or a character.

    A token's logprob leaves with the last of its bytes and is trimmed to the bytes that were
    returned, so the logprobs always spell the text.
    """

    def __init__(
        self,
        stops: Sequence[str] = (),
        keep_stop: bool = False,
        drop_first_space: bool = False,
        errors: str = "replace",
    ) -> None:
        self.stopped = False
        self._stops = [stop.encode() for stop in stops]
        self._keep_stop = keep_stop
        self._drop_space = drop_first_space
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors)
        self._held = b""
        self._logprobs: deque[Logprob] = deque()
        self._unreported = 0  # Bytes returned as text whose logprobs have not left yet

    def push(
        self, piece: bytes, logprob: Logprob | None = None, may_stop: bool = True
    ) -> tuple[str, list[Logprob]]:
        if self._drop_space and piece:
            piece, self._drop_space = piece.removeprefix(b" "), False
        if logprob:
            self._logprobs.append(logprob if piece == logprob.piece else replace(logprob, piece=piece))
        searched = len(self._held)
        self._held += piece
        hits = [
            (index, index + len(stop))
            for stop in self._stops
            if may_stop and (index := self._held.find(stop, max(0, searched - len(stop) + 1))) >= 0
        ]
        if not hits:
            return self._release(self._first_possible_stop() if self._stops else len(self._held))
        self.stopped = True
        start, end = min(hits)
        self._held = self._held[: end if self._keep_stop else start]
        return self.flush()

    def flush(self) -> tuple[str, list[Logprob]]:
        """The rest, less a character that was cut short."""
        text, logprobs = self._release(len(self._held))
        for logprob in self._logprobs:
            if self._unreported or not self.stopped:
                logprobs.append(replace(logprob, piece=logprob.piece[: self._unreported]))
                self._unreported -= len(logprobs[-1].piece)
        self._logprobs.clear()
        return text, logprobs

    def _first_possible_stop(self) -> int:
        held = self._held
        starts = (
            index for index in range(len(held)) if any(stop.startswith(held[index:]) for stop in self._stops)
        )
        return next(starts, len(held))

    def _release(self, count: int) -> tuple[str, list[Logprob]]:
        waiting = len(self._decoder.getstate()[0])
        text, self._held = self._decoder.decode(self._held[:count]), self._held[count:]
        self._unreported += waiting + count - len(self._decoder.getstate()[0])
        logprobs = []
        while self._logprobs and len(self._logprobs[0].piece) <= self._unreported:
            logprobs.append(self._logprobs.popleft())
            self._unreported -= len(logprobs[-1].piece)
        return text, logprobs
