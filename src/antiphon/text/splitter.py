"""The state machine that takes a model's output apart, whether it comes whole or in pieces."""

import enum
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from antiphon.text.calls import CallReader, Malformed
from antiphon.text.markup import Start, Turn
from antiphon.text.scanner import SPACES, Reader, Scanner
from antiphon.types.events import CallDelta

_Next = Reader[Callable[[], Any] | None]  # Each state returns the one that follows.


class Kind(enum.Enum):
    ANSWER = enum.auto()
    STRAY = enum.auto()  # Markup that made no call: part of the answer, but not to be spoken
    REASONING = enum.auto()
    PADDING = enum.auto()  # White space around reasoning
    MARKUP = enum.auto()


class Stretch(NamedTuple):
    kind: Kind
    text: str


class Splitter:
    """Every character comes back in exactly one stretch, in order."""

    def __init__(self, turn: Turn) -> None:
        self.calls = 0
        self.complete_calls = 0
        self._turn = turn
        self._scanner = Scanner()
        self._found: list[Stretch | CallDelta] = []
        self._gap: list[str] = []  # White space, kept only if more of the same kind follows
        self._is_reasoning = turn.start.is_reasoning
        self._has_reasoned = turn.start is not Start.UNDECIDED
        self._has_answered = False
        self._trims = turn.start is Start.OPENED  # White space here is dropped.
        self._follows_call = False
        calls = turn.calls
        self._openers = tuple(filter(None, (calls.opener, calls.bare_opener))) if calls else ()
        self._machine = self._run()

    def push(self, text: str, is_last: bool = False) -> list[Stretch | CallDelta]:
        self._scanner.add(text, is_last)
        next(self._machine, None)
        found, self._found = self._found, []
        return found

    @property
    def is_done(self) -> bool:
        return bool(self.complete_calls) and not self._turn.is_parallel

    def _run(self) -> Reader[None]:
        state: Any = self._reasoning if self._is_reasoning else self._opening
        while state:
            state = yield from state()
        self._close_gap(Kind.PADDING if self._is_reasoning else Kind.MARKUP if self._follows_call else None)

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._found.append(Stretch(kind, text))

    def _close_gap(self, kind: Kind | None = None) -> None:
        """With no kind, it joins the text that it is in."""
        kept, dropped = (Kind.REASONING, Kind.PADDING) if self._is_reasoning else (Kind.ANSWER, Kind.MARKUP)
        self._emit(kind or (dropped if self._trims else kept), "".join(self._gap))
        self._gap.clear()

    def _drop(self) -> None:
        self._close_gap(Kind.PADDING if self._is_reasoning else Kind.MARKUP)
        self._emit(Kind.MARKUP, self._scanner.release())

    def _keep(self, _: str = "", kind: Kind = Kind.ANSWER) -> None:
        text = self._scanner.release()
        body = text.lstrip(SPACES)
        self._gap.append(text[: len(text) - len(body)])
        if body:
            self._close_gap(kind if kind is Kind.STRAY and not self._trims else None)
            self._emit(Kind.REASONING if self._is_reasoning else kind, kept := body.rstrip(SPACES))
            self._gap.append(body[len(kept) :])
            self._trims = self._follows_call = False
            self._has_answered |= not self._is_reasoning
        if not (self._is_reasoning or self._trims or self._turn.functions) or kind is Kind.STRAY:
            self._close_gap(kind if kind is Kind.STRAY else None)

    def _opening(self) -> _Next:
        turn = self._turn
        if turn.reasoning and (turn.start is Start.UNDECIDED or not turn.is_verbatim):
            yield from self._scanner.skip()
            if turn.start is not Start.MID_ANSWER and (yield from self._scanner.peek(turn.reasoning.opener)):
                return self._reasoning
        return self._verbatim if turn.is_verbatim else self._answer

    def _reasoning(self) -> _Next:
        scanner, markers = self._scanner, self._turn.reasoning
        assert markers
        calls = self._openers[:1] if self._turn.functions else ()
        if not self._is_reasoning:
            self._drop()
            self._is_reasoning = self._has_reasoned = self._trims = True
        while True:
            marker = yield from scanner.until((markers.closer, markers.opener, *calls), self._keep)
            if marker in ("", *calls):
                return self._call if marker else None
            scanner.take(len(marker))
            if marker == markers.opener and not self._trims:
                self._keep()
                continue
            if marker == markers.opener and markers.label:
                yield from scanner.accept(markers.label)
            self._drop()
            if marker == markers.closer:
                self._is_reasoning, self._trims = False, not self._has_answered
                if not self._turn.is_verbatim:
                    return self._answer
                yield from scanner.skip("\n")
                self._drop()
                return self._verbatim

    def _verbatim(self) -> _Next:
        scanner = self._scanner
        if self._turn.functions and (yield from scanner.peek(self._openers[0])):
            return self._answer
        self._emit(Kind.ANSWER, scanner.release())
        yield from scanner.until((), lambda _: self._emit(Kind.ANSWER, scanner.release()))
        return None

    def _answer(self) -> _Next:
        scanner, turn, reasoning = self._scanner, self._turn, self._turn.reasoning
        markers = (*self._openers, *((turn.calls.closer,) if turn.calls else ()))
        markers += (reasoning.opener, reasoning.closer) if reasoning else ()
        self._keep()
        while (marker := (yield from scanner.until(markers, self._keep))) not in self._openers:
            if not marker:
                return None
            if reasoning and marker == reasoning.opener and (reasoning.reopens or self._trims):
                self._close_gap()
                return self._reasoning
            scanner.take(len(marker))
            self._close_gap()
            if reasoning and marker == reasoning.closer and self._has_reasoned:
                self._drop()
            else:
                self._keep(kind=Kind.STRAY)
        return self._call

    def _send(self, name: str | None, arguments: str) -> None:
        self._drop()
        if name:
            self.calls += 1
            self._is_reasoning, self._trims = False, not self._has_answered
        if name or arguments:
            self._found.append(CallDelta(self.calls - 1, name, arguments))

    def _call(self) -> _Next:
        scanner, markers = self._scanner, self._turn.calls
        assert markers
        reader = CallReader(scanner, markers, {} if self.is_done else self._turn.functions, self._send)
        closer = markers.closer if (yield from scanner.accept(markers.opener)) else markers.bare_closer
        try:
            yield from reader.read()
        except Malformed:
            if self._is_reasoning:  # It only spoke of a call.
                self._keep()
                return self._reasoning
            return partial(self._stray, markers.opener, closer)
        finally:
            self.complete_calls += reader.is_complete
        self._drop()
        yield from scanner.skip()
        self._gap.append(scanner.release())
        if (yield from scanner.accept_start(markers.closer)):
            self._drop()
        elif markers.notation != "xml" and not (
            scanner.is_spent or (yield from scanner.peek(markers.opener))
        ):
            return partial(self._stray, markers.opener, closer)  # It is still within the call's markers.
        self._follows_call = True
        return self._answer

    def _stray(self, opener: str, closer: str) -> _Next:
        scanner = self._scanner
        self._close_gap()
        self._keep(kind=Kind.STRAY)
        yield from scanner.until((opener, closer), lambda _: self._keep(kind=Kind.STRAY))
        yield from scanner.accept(closer)
        self._keep(kind=Kind.STRAY)
        return self._answer
