"""The other server's chunks, as one choice's events."""

import json
from dataclasses import dataclass, replace
from typing import Any

from antiphon.generation.parsers.markup import Start, Turn
from antiphon.generation.parsers.markup_parser import Kind, MarkupParser, Stretch
from antiphon.generation.remote.upstream import Json
from antiphon.protocol.errors import BadGateway
from antiphon.protocol.events import CallDelta, Finished, FinishReason, Logprob, TextDelta

NO_TOKEN = -1  # Its token ids are not told.


@dataclass
class _ToolCall:
    index: Any
    id: Any
    name: str
    arguments: str = ""


def _logprob(entry: Json, alternatives: int = 0) -> Logprob:
    """llama.cpp gives an alternative even when none is asked for."""
    piece = bytes(entry["bytes"]) if entry.get("bytes") else entry["token"].encode(errors="replace")
    others = (entry.get("top_logprobs") or ())[:alternatives]
    return Logprob(NO_TOKEN, piece, entry["logprob"], tuple(map(_logprob, others)))


def _text(value: Any) -> str:
    """JSON can spell half a character, which no reply could hold."""
    return (value or "").encode(errors="replace").decode()


class ChunkReader:
    def __init__(self, choice: int, turn: Turn, alternatives: int = 0) -> None:
        self._alternatives = alternatives
        self._choice, self._turn, self._parser = choice, turn, MarkupParser(turn)
        self._calls: list[_ToolCall] = []
        self._reason: str | None = None
        self._usage: Json = {}
        self._deltas, self._has_content = 0, False

    def read(self, chunk: Json) -> TextDelta | None:
        try:
            return self._read(chunk)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise BadGateway("The text model's server sent a chunk that is not in OpenAI's shape.") from None

    def close(self) -> tuple[list[TextDelta], Finished]:
        """Tool calls come only now, and whole: servers differ in how they number and mix their pieces."""
        if self._reason in (None, "abort", "error"):
            raise BadGateway("The text model's server ended its stream before the answer was finished.")
        is_cut = self._reason in ("length", "content_filter")
        last = self._delta("", self._parser.push("", is_last=True, is_cut=is_cut))
        calls = tuple(
            CallDelta(index, call.name, call.arguments or ("" if is_cut else "{}"))
            for index, call in enumerate(self._calls)
        )
        reason: FinishReason = "length" if is_cut else "tool_calls" if calls else "stop"
        deltas = [replace(last, calls=calls)] if last.text or last.reasoning or calls else []
        shown, counted = self._deltas + len(deltas), self._count("completion_tokens")
        finished = Finished(
            self._choice,
            reason,
            self._count("prompt_tokens_details", "cached_tokens"),
            reasoning_tokens=self._count("completion_tokens_details", "reasoning_tokens"),
            unseen_prompt_tokens=0 if self._choice else self._count("prompt_tokens"),
            unseen_tokens=counted and counted - shown,
        )
        return deltas, finished

    def _read(self, chunk: Json) -> TextDelta | None:
        self._usage = chunk.get("usage") or self._usage
        if not chunk.get("choices"):
            return None
        choice = chunk["choices"][0]
        delta, self._reason = choice.get("delta") or {}, choice.get("finish_reason") or self._reason
        reasoning = _text(delta.get("reasoning") or delta.get("reasoning_content"))
        content = _text(delta.get("content") or delta.get("refusal") or choice.get("text"))
        if reasoning and not self._has_content and self._turn.start.is_reasoning:  # It is taken out already.
            self._turn = replace(self._turn, start=Start.UNDECIDED)
            self._parser = MarkupParser(self._turn)
        self._has_content |= bool(content)
        ends_text = bool(delta.get("tool_calls")) and self._has_content and not self._calls
        for piece in delta.get("tool_calls") or ():
            self._add_to_calls(piece)
        if not (reasoning or content or ends_text):
            return None
        self._deltas += 1
        entries = (choice.get("logprobs") or {}).get("content") if content else None
        logprobs = tuple(_logprob(each, self._alternatives) for each in entries or ())
        had_calls, parsed = bool(self._calls), self._delta(reasoning, self._parser.push(content))
        ends_text |= bool(self._calls) and not had_calls
        # "Let me look." is spoken while the call is still being written.
        return replace(parsed, logprobs=logprobs, spoken=parsed.text + "\n" if ends_text else None)

    def _delta(self, reasoning: str, found: list[Stretch | CallDelta]) -> TextDelta:
        def joined(kind: Kind) -> str:
            return "".join(each.text for each in found if isinstance(each, Stretch) and each.kind is kind)

        for each in found:
            if isinstance(each, CallDelta):
                self._add_to_calls({"function": {"name": each.name, "arguments": each.arguments}})
        return TextDelta(
            self._choice, NO_TOKEN, joined(Kind.ANSWER), (), (), reasoning + joined(Kind.REASONING)
        )

    def _add_to_calls(self, piece: Json) -> None:
        """Ollama sends each call whole, and may give them all one index. Others send a call's id once."""
        function, index, call_id = piece.get("function") or {}, piece.get("index"), piece.get("id")
        call = next((each for each in reversed(self._calls) if index in (None, each.index)), None)
        if function.get("name") and not (call and call_id and call_id == call.id):
            self._calls.append(call := _ToolCall(index, call_id, _text(function["name"])))
        if call and (arguments := function.get("arguments")) is not None:
            call.arguments += _text(arguments if isinstance(arguments, str) else json.dumps(arguments))

    def _count(self, *path: str) -> int:
        value: Any = self._usage
        for name in path:
            value = value.get(name) if isinstance(value, dict) else None
        return value if isinstance(value, int) else 0
