"""Builds a response from a request's events, and tells of each step as a stream event."""

import itertools
import time
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field, replace

from antiphon.protocol.errors import AntiphonError, InvalidRequest
from antiphon.protocol.events import Event, Finished, Logprob, TextDelta
from antiphon.server.exchange import Work
from antiphon.server.replies.choices import logprob_entries
from antiphon.server.routes.responses.body import ResponseBody, in_our_words
from antiphon.server.routes.responses.items import answered, read_items, seal
from antiphon.server.routes.responses.store import Store
from antiphon.server.schemas.fields import Json, blaming

# For each type of item: the prefix of its id, and the stem of its events' names
_NAMES = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
}
_CONSTANT: dict[str, Json] = {"message": {"role": "assistant"}, "reasoning": {"summary": []}}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


@dataclass
class _OutputItem:
    """The output item that is being written."""

    kind: str
    head: Json  # The fields that are known from the start
    place: Json  # The fields by which events point to it
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    def part(self) -> Json:
        extras = {"annotations": [], "logprobs": list(self.logprobs)} if self.kind == "message" else {}
        return {"type": _NAMES[self.kind][1], "text": "".join(self.pieces)} | extras

    def snapshot(self, status: str) -> Json:
        if self.kind == "function_call":
            return self.head | {"status": status, "arguments": "".join(self.pieces)}
        return self.head | {"status": status, "content": [] if status == "in_progress" else [self.part()]}


class ResponseBuilder:
    """The whole reply is the `response` that the last event carries."""

    def __init__(self, body: ResponseBody, model: str, prompt_tokens: int) -> None:
        self._body = body
        self._numbers = itertools.count()
        self._prompt_tokens, self._tokens = prompt_tokens, 0
        self._output: list[Json] = []
        self._item: _OutputItem | None = None
        self._logprobs: list[Logprob] = []  # They may come before their text.
        self.response: Json = body.echo() | {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
        }

    def opening(self) -> Iterator[Json]:
        yield self._event("created", response=self.response)
        yield self._event("in_progress", response=self.response)

    def add(self, event: Event) -> Iterator[Json]:
        if isinstance(event, Finished):
            yield from self._finish(event)
        elif isinstance(event, TextDelta):
            self._tokens += 1
            self._logprobs += event.logprobs
            if event.reasoning:
                yield from self._write("reasoning", event.reasoning)
            if event.text:
                yield from self._write("message", event.text, self._logprobs)
                self._logprobs = []
            for call in event.calls:
                if call.name is not None:
                    yield from self._open("function_call", name=call.name, call_id=_new_id("call"))
                if call.arguments:
                    yield from self._write("function_call", call.arguments)

    def fail(self, error: AntiphonError) -> Iterator[Json]:
        yield from self._close("incomplete")
        facts = {"code": error.code, "message": error.message, "param": error.param}
        # The event's type has these at the top, but the stock client raises only on a nested `error`.
        yield self._event("error", **facts, error=facts) | {"type": "error"}
        yield self._end("failed", error={"code": "server_error", "message": error.message})

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _open(self, kind: str, **known: str) -> Iterator[Json]:
        yield from self._close("completed")
        head = {"id": _new_id(_NAMES[kind][0]), "type": kind, **_CONSTANT.get(kind, {}), **known}
        item = self._item = _OutputItem(
            kind, head, {"item_id": head["id"], "output_index": len(self._output)}
        )
        yield self._event(
            "output_item.added", output_index=len(self._output), item=item.snapshot("in_progress")
        )
        if kind != "function_call":
            item.place["content_index"] = 0
            yield self._event("content_part.added", **item.place, part=item.part())

    def _write(self, kind: str, text: str, logprobs: Sequence[Logprob] = ()) -> Iterator[Json]:
        if not self._item or self._item.kind != kind:
            yield from self._open(kind)
        assert self._item
        entries = logprob_entries(logprobs)
        self._item.pieces.append(text)
        self._item.logprobs += entries
        extras = {"logprobs": entries} if kind == "message" else {}
        yield self._event(f"{_NAMES[kind][1]}.delta", **self._item.place, delta=text, **extras)

    def _close(self, status: str) -> Iterator[Json]:
        item, self._item = self._item, None
        if not item:
            return
        done, name = item.snapshot(status), f"{_NAMES[item.kind][1]}.done"
        if item.kind == "function_call":
            yield self._event(name, **item.place, name=done["name"], arguments=done["arguments"])
        else:
            part = done["content"][0]
            extras = {"logprobs": item.logprobs} if item.kind == "message" else {}
            yield self._event(name, **item.place, text=part["text"], **extras)
            yield self._event("content_part.done", **item.place, part=part)
            if item.kind == "reasoning" and "reasoning.encrypted_content" in self._body.include:
                done["encrypted_content"] = seal(part["text"])
        yield self._event("output_item.done", output_index=len(self._output), item=done)
        self._output.append(done)

    def _finish(self, event: Finished) -> Iterator[Json]:
        self._prompt_tokens += event.unseen_prompt_tokens
        self._tokens += event.unseen_tokens
        usage = {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {"cached_tokens": event.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._tokens,
            "output_tokens_details": {"reasoning_tokens": event.reasoning_tokens},
            "total_tokens": self._prompt_tokens + self._tokens,
        }
        if event.reason == "length":
            yield from self._close("incomplete")
            yield self._end("incomplete", usage=usage, incomplete_details={"reason": "max_output_tokens"})
            return
        if self._body.generate and (not self._item or self._item.kind == "reasoning"):
            yield from self._open("message")  # An empty answer is still one: agents ask again until it comes.
        yield from self._close("completed")
        yield self._end("completed", usage=usage, completed_at=int(time.time()))

    def _end(self, status: str, **fields: object) -> Json:
        self.response = self.response | {"status": status, "output": self._output, **fields}
        return self._event(status, response=self.response)


async def _no_answer() -> AsyncIterator[Event]:
    yield Finished(0, "stop")


async def respond(
    work: Work, body: ResponseBody, store: Store, socket_id: str | None = None
) -> tuple[ResponseBuilder, AsyncIterator[Json]]:
    """Returns once the request is accepted. A socket keeps even an unstored response, for itself alone."""
    service, previous = work.service, body.previous_response_id
    service.check_model(body.model)
    with blaming("previous_response_id"):
        history = store.get(previous, socket_id).messages if previous else ()
    with in_our_words():
        request = body.typed(service)
        messages = await read_items(service, body.items, history, store.item)
        if not body.generate:
            prompt_tokens, events = 0, _no_answer()
        elif messages or request.messages:
            started, events = await work.start(replace(request, messages=request.messages + messages))
            prompt_tokens = len(started.prompt_token_ids)
        else:
            raise InvalidRequest("`input` must hold at least one item.", "input")
    reply = ResponseBuilder(body, service.names[0], prompt_tokens)

    async def steps() -> AsyncIterator[Json]:
        for step in reply.opening():
            yield step
        async for event in events:
            made = list(reply.add(event))
            if isinstance(event, Finished) and (body.store or socket_id):  # Before the client can ask for it
                whole = messages + answered(reply.response["output"])
                store.add(reply.response, whole, None if body.store else socket_id)
            for step in made:
                yield step

    return reply, steps()
