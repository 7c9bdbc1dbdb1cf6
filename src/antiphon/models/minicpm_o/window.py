"""Forgets a conversation's oldest units. Those that stay keep their cache, turned to their new positions."""

from collections import deque
from collections.abc import Sequence
from itertools import takewhile

from antiphon.plugin import Kv, Span, Window

_RECOMPUTED_TOKENS = 64  # A longer memory would cost many units' work, each time that its start changed.


class Forgetting:
    """The cache holds a prefix, then what is remembered of forgotten units, then a suffix, then the units."""

    def __init__(self, kv: Kv, window: Window, suffix: list[int], marker: list[int]) -> None:
        self._kv, self._window, self._suffix, self._marker = kv, window, suffix, marker
        self._prefix_rows = len(kv) - len(suffix)
        self._units: deque[tuple[int, Sequence[int]]] = deque()  # Each one's rows, and what it said
        self._remembered: list[int] = []

    @property
    def _preamble(self) -> list[int]:
        return [*(self._marker if self._remembered else ()), *self._remembered, *self._suffix]

    def add(self, rows: int, said: Sequence[int]) -> None:
        if self._window.mode != "off":
            self._units.append((rows, said))

    async def evict(self) -> None:
        window, units, kv, dropped = self._window, self._units, self._kv, 0
        said: Sequence[int] = ()
        if window.mode == "basic" and len(kv) > window.high_tokens:
            while units and len(kv) - dropped > window.low_tokens:
                dropped += units.popleft()[0]
        elif window.mode == "context" and len(units) > window.units:
            dropped, said = units.popleft()
        if not dropped:
            return
        await self._make_room(len(said))
        old, self._remembered = self._preamble, [*self._remembered, *said][-window.memory_tokens :]
        new, stop = self._preamble, self._prefix_rows + len(old) + dropped
        if new == old:
            await kv.cut(stop - dropped, stop)
        else:  # What begins as it did before needs no computing.
            same = len(list(takewhile(bool, map(int.__eq__, old, new))))
            await kv.rewrite(self._prefix_rows + same, stop, Span(new[same:]))
        await kv.shift(self._prefix_rows + len(new), len(new) - len(old) - dropped)

    async def _make_room(self, count: int) -> None:
        """A long memory is shifted, as units are, and by an eighth at once: each shift rounds its keys."""
        most, start = self._window.memory_tokens, self._prefix_rows + len(self._marker)
        if most > _RECOMPUTED_TOKENS and (excess := len(self._remembered) + count - most) > 0:
            gone = max(excess, most // 8)
            del self._remembered[:gone]
            await self._kv.cut(start, start + gone)
            await self._kv.shift(start, -gone)
