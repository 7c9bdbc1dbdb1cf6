"""What the routes share in their replies."""

import time
import uuid
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from antiphon.protocol.events import Echo, Event, Finished, Logprob, TextDelta
from antiphon.server.schemas.fields import GenerationFields, Json

REPLY_KEYS = "id object created model choices usage"


def logprob_number(logprob: Logprob) -> float | None:
    return None if logprob.logprob is None else max(logprob.logprob, -9999.0)  # JSON has no infinity.


def token_name(logprob: Logprob, as_id: bool) -> str:
    return f"token_id:{logprob.token_id}" if as_id else logprob.piece.decode(errors="backslashreplace")


def logprob_entries(logprobs: Sequence[Logprob], as_ids: bool = False) -> list[Json]:
    def entry(each: Logprob) -> Json:
        return {"token": token_name(each, as_ids), "logprob": logprob_number(each), "bytes": list(each.piece)}

    return [entry(each) | {"top_logprobs": list(map(entry, each.alternatives))} for each in logprobs]


@dataclass
class Choice:
    """A whole answer, gathered from its events."""

    texts: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    reason: str | None = None
    thoughts: list[str] = field(default_factory=list)
    _calls: list[tuple[str, str, list[str]]] = field(default_factory=list)  # Id, name and arguments

    @property
    def text(self) -> str:
        return "".join(self.texts)

    @property
    def reasoning(self) -> str | None:
        return "".join(self.thoughts) or None

    @property
    def tool_calls(self) -> list[Json]:
        return [self.call(index, "".join(parts)) for index, (*_, parts) in enumerate(self._calls)]

    def call(self, index: int, arguments: str) -> Json:
        call_id, name, _ = self._calls[index]
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}

    def add(self, event: Event) -> None:
        if isinstance(event, TextDelta | Echo):
            self.texts.append(event.text)
            self.logprobs += event.logprobs
        if isinstance(event, TextDelta):
            self.token_ids.append(event.token_id)
            self.thoughts.append(event.reasoning)
            for call in event.calls:
                if call.name:
                    self._calls.append((f"call_{uuid.uuid4().hex[:24]}", call.name, []))
                self._calls[call.index][2].append(call.arguments)
        elif isinstance(event, Finished):
            self.reason = event.reason


class Plan:
    """All that a model writes before a picture: its reasoning, and then any other words."""

    def __init__(self) -> None:
        self.text = ""
        self._gap = ""

    def add(self, event: TextDelta) -> str:
        """Returns what the text grew by."""
        more = event.reasoning
        self._gap = "\n\n" if more else self._gap
        if event.text:
            more, self._gap = more + self._gap + event.text, ""
        self.text += more
        return more


class Envelope:
    """Wraps choices in a reply or in chunks, and counts their tokens."""

    def __init__(
        self, id_prefix: str, model: str, body: GenerationFields, prompts: list[tuple[int, ...]]
    ) -> None:
        self._head = {"id": f"{id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._options = body.stream_options
        self._once: Json = {"prompt_token_ids": list(prompts[0])} if body.return_token_ids else {}
        self._prompt_tokens = sum(map(len, prompts))
        self._completion_tokens = self._cached_tokens = self._reasoning_tokens = 0

    def count(self, event: Event) -> None:
        if isinstance(event, TextDelta):
            self._completion_tokens += 1
        elif isinstance(event, Finished):
            self._cached_tokens += event.cached_tokens if event.choice == 0 else 0
            self._reasoning_tokens += event.reasoning_tokens
            self._prompt_tokens += event.unseen_prompt_tokens
            self._completion_tokens += event.unseen_tokens

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }

    def whole(self, kind: str, choices: list[Json]) -> Json:
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()} | self._once

    async def chunks(
        self, kind: str, parts: AsyncIterator[tuple[Json, Json]], usage_extras: Json
    ) -> AsyncIterator[Json]:
        """Each part is one choice, and whatever goes beside it at the top level."""
        head, once = self._head | {"object": kind}, self._once
        async for choice, extras in parts:
            usage = {"usage": self._usage()} if self._options.continuous_usage_stats else {}
            yield head | {"choices": [choice]} | extras | usage | once
            once = {}
        if self._options.include_usage:
            yield head | {"choices": [], "usage": self._usage()} | usage_extras
