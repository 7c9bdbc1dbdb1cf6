"""The markers that set reasoning and function calls apart from an answer."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Schema = Any
QUOTE = '<|"|>'  # Around a string, in the notation "braces"


@dataclass(frozen=True)
class ReasoningMarkers:
    opener: str = "<think>"
    closer: str = "</think>"
    label: str = ""  # May follow the opener
    is_implied: bool = False  # Reasoning begins even without its opener.
    reopens: bool = False  # It may begin again in the middle of an answer.
    may_stand_in: bool = False  # A request can ask for it to replace an empty answer.


@dataclass(frozen=True)
class CallMarkers:
    notation: Literal["json", "xml", "braces"]
    opener: str = "<tool_call>"
    closer: str = "</tool_call>"
    bare_opener: str = ""  # Begins a call whose opener was left out
    bare_closer: str = ""
    padding: str = "\n"  # What the model writes around a value in XML


_XML = CallMarkers("xml", bare_opener="<function=", bare_closer="</function>")
REASONING = {
    "qwen3": ReasoningMarkers(),
    "mimo": ReasoningMarkers(),
    "nemotron_v3": ReasoningMarkers(may_stand_in=True),
    "deepseek_r1": ReasoningMarkers(is_implied=True),
    "gemma4": ReasoningMarkers("<|channel>", "<channel|>", label="thought\n", reopens=True),
}
CALLS = {
    "hermes": CallMarkers("json"),
    "qwen3_coder": _XML,
    "qwen3_xml": _XML,
    "mimo": replace(_XML, padding=""),
    "gemma4": CallMarkers("braces", "<|tool_call>", "<tool_call|>"),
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

    @property
    def markers(self) -> list[str]:
        reasoning = [self.reasoning.opener, self.reasoning.closer] if self.reasoning else []
        return reasoning + ([self.calls.opener, self.calls.closer, QUOTE] if self.calls else [])
