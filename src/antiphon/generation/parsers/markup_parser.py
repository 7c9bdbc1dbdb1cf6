"""The state machine that takes a model's output apart, whether it comes whole or in pieces."""

import enum
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from antiphon.generation.parsers.markup import Start, Turn
from antiphon.generation.parsers.tool_calls import Malformed, ToolCallParser
from antiphon.protocol.events import CallDelta
from antiphon.text.hidden import CodeTracker
from antiphon.text.scanner import SPACES, Reader, Scanner

_Next = Reader[Callable[[], Any] | None]  # Each state returns the one that follows.
_BEFORE_WORD, _AFTER_WORD = re.compile(r"""(?:\S |["'(“‘*])\Z"""), " .,;:!?)\"'”’*"
_MID_SENTENCE = re.compile(r"[\w,，、] ?\Z")
_LIKE_A_CALL = re.compile(r"\s*+[\w.:-]*+\s*+(?:[({\[<\"=]|\Z)")


class Kind(enum.Enum):
    ANSWER = enum.auto()
    EXAMPLE = enum.auto()  # A call that the answer only shows: part of it, but not to be spoken
    REASONING = enum.auto()
    PADDING = enum.auto()  # White space around reasoning
    MARKUP = enum.auto()


class Stretch(NamedTuple):
    kind: Kind
    text: str


class MarkupParser:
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
        self._follows_call = self._is_cut = False
        self._shown, self._code = "", CodeTracker()  # The answer's last characters, and whether in code
        calls = turn.calls
        self._openers = tuple(filter(None, (calls.opener, calls.bare_opener))) if calls else ()
        self._machine = self._run()

    def push(self, text: str, is_last: bool = False, is_cut: bool = False) -> list[Stretch | CallDelta]:
        """`is_cut` says that the output ran out of tokens."""
        self._is_cut = is_last and is_cut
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
        if kind in (Kind.ANSWER, Kind.EXAMPLE):
            self._shown = (self._shown + text)[-2:]
            for char in text:
                self._code.push(char)

    def _close_gap(self, kind: Kind | None = None) -> None:
        """With no kind, it joins the text that it is in."""
        kept, dropped = (Kind.REASONING, Kind.PADDING) if self._is_reasoning else (Kind.ANSWER, Kind.MARKUP)
        self._emit(kind or (dropped if self._trims else kept), "".join(self._gap))
        self._gap.clear()

    def _drop(self) -> None:
        self._close_gap(Kind.PADDING if self._is_reasoning else Kind.MARKUP)
        self._emit(Kind.MARKUP, self._scanner.release())

    def _omit(self, markup: str) -> None:
        """Leaves one gap between the words on either side."""
        self._close_gap()
        self._emit(Kind.MARKUP, markup)
        self._trims = not self._shown[-1:].strip()

    def _keep(self, _: str = "", kind: Kind = Kind.ANSWER) -> None:
        self._show(self._scanner.release(), kind)

    def _show(self, text: str, kind: Kind = Kind.ANSWER) -> None:
        body = text.lstrip(SPACES)
        self._gap.append(text[: len(text) - len(body)])
        if body:
            self._close_gap(kind if kind is Kind.EXAMPLE and not self._trims else None)
            self._emit(Kind.REASONING if self._is_reasoning else kind, kept := body.rstrip(SPACES))
            self._gap.append(body[len(kept) :])
            self._trims = self._follows_call = False
            self._has_answered |= not self._is_reasoning
        if not (self._is_reasoning or self._trims or self._turn.functions) or kind is Kind.EXAMPLE:
            self._close_gap(kind if kind is Kind.EXAMPLE else None)

    def _is_quoted(self, marker: str) -> bool:
        return marker in self._turn.asked_about or self._code.is_open

    def _is_word(self, marker: str) -> Reader[bool]:
        """Whether the next marker stands in a sentence, as in "the <think> tag"."""
        calls, before = self._turn.calls, self._shown + "".join(self._gap)
        if calls and marker in calls.all and (self._turn.has_tools or self._turn.functions):
            return False
        if not _BEFORE_WORD.search(before[-2:]) or (yield from self._scanner.peek(f"{marker} {{")):
            return False
        return bool((yield from self._scanner.peek(*(marker + char for char in _AFTER_WORD))))

    def _reopens(self, marker: str) -> bool:
        """An opener within a sentence is seldom closed, and would take the rest of the answer with it."""
        reasoning, before = self._turn.reasoning, self._shown + "".join(self._gap)
        if not reasoning or marker != reasoning.opener:
            return False
        return reasoning.interrupts or not _MID_SENTENCE.search(before[-2:])

    def _end_within(self, start: str) -> None:
        """The output ends with the start of a marker. A short one may as well be text."""
        turn = self._turn
        is_likely = turn.has_tools or turn.functions or (turn.reasoning and not self._has_answered)
        longest_text = "<tool" if not self._is_cut else "" if is_likely else "</"
        self._scanner.take(len(start))
        if len(start) > len(longest_text) and (self._is_cut or not self._code.is_open):
            self._drop()
        else:
            self._keep()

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
            marker = yield from scanner.until((markers.closer, markers.opener, *calls), self._keep, True)
            if marker in calls:
                return self._call
            if marker not in (markers.closer, markers.opener):
                self._end_within(marker)
                return None
            scanner.take(len(marker))
            if marker == markers.opener and not self._trims:
                self._keep()
                continue
            if marker == markers.opener and markers.label:
                yield from scanner.accept_start(markers.label)
            self._drop()
            if marker == markers.closer:
                self._is_reasoning, self._trims = False, not self._has_answered
                if not self._turn.is_verbatim:
                    return self._answer
                yield from scanner.skip("\n")
                self._drop()
                return self._verbatim

    def _verbatim(self) -> _Next:
        scanner, turn = self._scanner, self._turn
        openers = self._openers[:1] if turn.functions else ()
        if (yield from scanner.peek(*openers)):
            return self._call
        self._emit(Kind.ANSWER, scanner.release())
        openers += (turn.reasoning.opener,) if turn.reasoning and not self._has_reasoned else ()
        if self._is_cut and not (yield from scanner.peek(*openers)):
            yield from scanner.accept_start(*openers)
            self._drop()
        yield from scanner.until((), lambda _: self._emit(Kind.ANSWER, scanner.release()))
        return None

    def _answer(self) -> _Next:
        scanner, markers = self._scanner, self._turn.markers
        self._keep()
        while (marker := (yield from scanner.until(markers, self._keep, or_start=True))) in markers:
            is_word = yield from self._is_word(marker)
            if marker in self._openers and not is_word:
                return self._call
            is_text = is_word or self._is_quoted(marker)
            if not is_text and self._reopens(marker):
                self._close_gap()
                return self._reasoning
            scanner.take(len(marker))
            if is_text:
                self._keep()
            else:
                self._omit(scanner.release())
        self._end_within(marker)
        return None

    def _send(self, name: str | None, arguments: str) -> None:
        self._drop()
        if name:
            self.calls += 1
            self._is_reasoning, self._trims = False, not self._has_answered
        if name or arguments:
            self._found.append(CallDelta(self.calls - 1, name, arguments))

    def _call(self) -> _Next:
        scanner, markers, functions = self._scanner, self._turn.calls, self._turn.functions
        assert markers
        parser = ToolCallParser(scanner, markers, {} if self.is_done else functions, self._send)
        self._gap.append(scanner.release())
        opener = yield from scanner.accept(markers.opener)
        closer = markers.closer if opener else markers.bare_closer
        try:
            yield from parser.read()
        except Malformed:
            if self._is_reasoning:  # It only spoke of a call.
                self._keep()
                return self._reasoning
            may_be_text = not (parser.has_begun or (functions and (self._is_cut or self.is_done)))
            if may_be_text and self._is_quoted(opener or markers.bare_opener):
                return partial(self._example, opener, closer)
            return partial(self._stray, closer, "" if parser.has_begun else opener)
        finally:
            self.complete_calls += parser.is_complete
        self._drop()
        yield from scanner.skip()
        self._gap.append(scanner.release())
        if (yield from scanner.accept_start(markers.closer)):
            self._drop()
        elif markers.notation != "xml" and not (
            scanner.is_spent or (yield from scanner.peek(markers.opener))
        ):
            return partial(self._stray, closer)  # It is still within the call's markers.
        self._follows_call = True
        return self._answer

    def _example(self, opener: str, closer: str) -> _Next:
        """An opener that is quoted, with the call after it if there is one."""
        scanner = self._scanner
        if (text := scanner.release()).rstrip(SPACES) == opener:
            self._show(text)
            return self._answer
        self._close_gap()
        self._show(text, Kind.EXAMPLE)
        yield from scanner.until((closer, "`"), lambda _: self._keep(kind=Kind.EXAMPLE))
        yield from scanner.accept(closer)
        self._keep(kind=Kind.EXAMPLE)
        return self._answer

    def _stray(self, closer: str, opener: str = "") -> _Next:
        """Markup that makes no call. Prose after an `opener` that is never closed is still the answer."""
        scanner = self._scanner
        if opener:
            marker = yield from scanner.until(self._turn.markers, len, or_start=True)
            text = scanner.release()
            if marker != closer and not _LIKE_A_CALL.match(text, len(opener)):
                self._omit(opener)
                self._show(text.removeprefix(opener))
                return self._answer
            self._omit(text)
        yield from scanner.until((self._openers[0], closer), len)
        yield from scanner.accept(closer)
        self._omit(scanner.release())
        return self._answer
