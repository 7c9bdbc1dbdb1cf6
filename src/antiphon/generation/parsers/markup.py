"""The markers that set reasoning and function calls apart from an answer."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Literal

from antiphon.protocol.requests import ChatRequest

Schema = Any
QUOTE = '<|"|>'  # Around a string, in the notation "braces"


@dataclass(frozen=True)
class ReasoningMarkers:
    opener: str = "<think>"
    closer: str = "</think>"
    label: str = ""  # May follow the opener
    interrupts: bool = False  # It may begin in the middle of a sentence.
    is_implied: bool = False  # Reasoning begins even without its opener.
    may_stand_in: bool = False  # A request can ask for it to replace an empty answer.


@dataclass(frozen=True)
class CallMarkers:
    notation: Literal["json", "xml", "braces"]
    opener: str = "<tool_call>"
    closer: str = "</tool_call>"
    bare_opener: str = ""  # Begins a call whose opener was left out
    bare_closer: str = ""
    padding: str = "\n"  # What the model writes around a value in XML
    others: tuple[str, ...] = ("<tool_response>", "</tool_response>")  # Never rightly outside a call

    @property
    def all(self) -> tuple[str, ...]:
        own = self.opener, self.closer, self.bare_opener, self.bare_closer
        return *filter(None, own), *self.others


_XML = CallMarkers("xml", bare_opener="<function=", bare_closer="</function>")
_XML = replace(_XML, others=(*_XML.others, "</parameter>"))
REASONING = {
    "qwen3": ReasoningMarkers(),
    "mimo": ReasoningMarkers(),
    "nemotron_v3": ReasoningMarkers(may_stand_in=True),
    "deepseek_r1": ReasoningMarkers(is_implied=True),
    "gemma4": ReasoningMarkers("<|channel>", "<channel|>", label="thought\n", interrupts=True),
}
CALLS = {
    "hermes": CallMarkers("json"),
    "qwen3_coder": _XML,
    "qwen3_xml": _XML,
    "mimo": replace(_XML, padding=""),
    "gemma4": CallMarkers(
        "braces",
        "<|tool_call>",
        "<tool_call|>",
        others=(*CallMarkers.others, "<|tool_response>", "<tool_response|>", QUOTE),
    ),
}


class Start(enum.Enum):
    """Where the prompt leaves off."""

    UNDECIDED = enum.auto()
    OPENED = enum.auto()
    MID_REASONING = enum.auto()
    CLOSED = enum.auto()
    MID_ANSWER = enum.auto()

    @property
    def is_reasoning(self) -> bool:
        return self in (Start.OPENED, Start.MID_REASONING)


def start_after(prefix: str, markers: ReasoningMarkers | None, is_continued: bool = False) -> Start:
    """`prefix` is what the template wrote of this turn, and none of the turns before."""
    if markers and prefix.rfind(markers.opener) > prefix.rfind(markers.closer):
        written = prefix.rpartition(markers.opener)[2].strip()
        return Start.OPENED if written in ("", markers.label.strip()) else Start.MID_REASONING
    if is_continued:
        return Start.MID_ANSWER
    if markers and markers.closer in prefix:
        return Start.CLOSED
    return Start.OPENED if markers and markers.is_implied else Start.UNDECIDED


@dataclass(frozen=True)
class Turn:
    """How to read one answer. By default, it is all text."""

    reasoning: ReasoningMarkers | None = None
    calls: CallMarkers | None = None
    start: Start = Start.UNDECIDED
    functions: Mapping[str, Schema] = field(default_factory=dict)  # Those that may be called
    is_parallel: bool = True
    is_verbatim: bool = False  # A grammar shapes the answer, so markers within it are text.
    reasoning_stands_in: bool = False
    has_tools: bool = False  # The conversation shows functions or their results, even if none may be called.
    asked_about: frozenset[str] = frozenset()  # Markers that the user wrote, and may be answered with

    @property
    def markers(self) -> tuple[str, ...]:
        reasoning = (self.reasoning.opener, self.reasoning.closer) if self.reasoning else ()
        return reasoning + (self.calls.all if self.calls else ())

    def answering(self, request: ChatRequest) -> "Turn":
        """With tools about, instructions and old turns name markers to have them used, and not discussed."""
        messages = request.messages
        has_tools = bool(request.tools) or any(each.calls or each.role == "tool" for each in messages)
        asking = [
            each for each in messages if each.role == "user" or (each.role == "system" and not has_tools)
        ]
        texts = [part for each in asking[-has_tools:] for part in each.parts if isinstance(part, str)]
        signs = {marker: _signs(marker) for marker in self.markers}
        named = {sign for sign in {*chain(*signs.values())} if any(sign in text for text in texts)}
        asked_about = frozenset(marker for marker in signs if signs[marker] & named)
        return replace(self, has_tools=has_tools, asked_about=asked_about)


def _signs(marker: str) -> set[str]:
    """What shows that a text speaks of this marker or its partner. A plain word such as "think" does not."""
    name = marker.strip("</|=>")
    return (
        {name} if "_" in name else {f"<{name}>", f"</{name}>", f"<{name}=", f"|{name}>", f"<{name}|", marker}
    )
