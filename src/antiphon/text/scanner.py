"""Reads text that arrives in pieces.

A reader is a generator that pauses whenever it needs more. It never sees where the pieces were cut,
and never looks back further than a marker's length.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

Result = TypeVar("Result")
Reader = Generator[None, None, Result]
SPACES = " \t\r\n"


@cache
def _pattern(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Matches a marker as group 1, or else the start of one that the text's end has cut."""
    starts = [re.escape(marker[:size]) + r"\Z" for marker in markers for size in range(1, len(marker))]
    return re.compile("|".join([f"({'|'.join(map(re.escape, markers)) or '(?!)'})", *starts, r"\Z"]))


class Scanner:
    def __init__(self) -> None:
        self.has_ended = False
        self._text = ""
        self._at = 0
        self._taken: list[str] = []

    def add(self, text: str, is_last: bool = False) -> None:
        self._text, self._at, self.has_ended = self._text[self._at :] + text, 0, is_last

    @property
    def is_spent(self) -> bool:
        return self.has_ended and self._at == len(self._text)

    def take(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        self._taken.append(text)
        return text

    def release(self) -> str:
        """All that was taken since the last call."""
        text, self._taken = "".join(self._taken), []
        return text

    def until(
        self, markers: tuple[str, ...], receive: Callable[[str], object], or_start: bool = False
    ) -> Reader[str]:
        """Takes the text before the first marker. Returns that marker, untaken, or "" at the end.

        With `or_start`, what the end has left of a marker counts as one.
        """
        pattern = _pattern(markers)
        while True:
            match = pattern.search(self._text, self._at)
            assert match
            if self.has_ended and not match[1] and match[0] and not or_start:
                receive(self.take(match.start() + 1 - self._at))  # A shorter marker may lie within.
                continue
            if match.start() > self._at:
                receive(self.take(match.start() - self._at))
            if match[1] or self.has_ended:
                return match[0]
            yield

    def peek(self, *markers: str) -> Reader[str]:
        """The marker that comes next, if one does."""
        pattern = _pattern(markers)
        while (match := pattern.match(self._text, self._at)) and not (match[1] or self.has_ended):
            yield
        return (match and match[1]) or ""

    def accept(self, *markers: str) -> Reader[str]:
        return self.take(len((yield from self.peek(*markers))))

    def accept_start(self, *markers: str) -> Reader[str]:
        """Takes a marker, even if the end has cut it short."""
        yield from self.peek(*markers)
        match = _pattern(markers).match(self._text, self._at)
        return self.take(len(match[0]) if match else 0)

    def skip(self, characters: str = SPACES) -> Reader[None]:
        while True:
            end = self._at
            while end < len(self._text) and self._text[end] in characters:
                end += 1
            self.take(end - self._at)
            if end < len(self._text) or self.has_ended:
                return
            yield
