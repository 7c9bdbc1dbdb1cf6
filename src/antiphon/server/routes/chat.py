"""POST /v1/chat/completions: events become a reply, whole or streamed."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response

from antiphon.protocol.events import AudioDelta, Drawn, Event, Finished, Progress, Started, TextDelta
from antiphon.protocol.requests import ChatRequest
from antiphon.server.exchange import Current, Exchange
from antiphon.server.openapi import EVENTS, gives, takes
from antiphon.server.replies.chat import Answer, ChunkPart, DrawnAnswer
from antiphon.server.replies.choices import REPLY_KEYS, Envelope
from antiphon.server.schemas.chat import ChatBody
from antiphon.server.schemas.fields import Json

router = APIRouter()


class ChatReply:
    """The reply to a request that the model has accepted."""

    def __init__(
        self,
        exchange: Exchange,
        body: ChatBody,
        request: ChatRequest,
        started: Started,
        events: AsyncIterator[Event],
    ) -> None:
        service, indices = exchange.service, range(request.sampling.n)
        self._body, self._events = body, events
        self._envelope = Envelope("chatcmpl", service.names[0], body, [started.prompt_token_ids])
        self._drawn = [DrawnAnswer(index, body, service) for index in indices if request.drawing]
        self._answers: Sequence[Answer] = self._drawn or [
            Answer(index, body, bool(request.voice), service) for index in indices
        ]

    @classmethod
    async def start(cls, exchange: Exchange, body: ChatBody) -> "ChatReply":
        exchange.service.check_model(body.model)
        request = await body.typed(exchange.service)
        with body.naming_size():
            return cls(exchange, body, request, *await exchange.start(request))

    async def _addressed(self) -> AsyncIterator[tuple[Answer, Event]]:
        async for event in self._events:
            assert isinstance(event, TextDelta | AudioDelta | Progress | Drawn | Finished)
            self._envelope.count(event)
            yield self._answers[event.choice], event

    async def _parts(self) -> AsyncIterator[ChunkPart]:
        for answer in self._answers:
            yield answer.opening()
        async for answer, event in self._addressed():
            made = answer.parts(event)
            # Compressing a clause or a picture takes long enough to make other streams stutter.
            for part in (
                await asyncio.to_thread(list, made) if isinstance(event, AudioDelta | Drawn) else made
            ):
                yield part

    def chunks(self) -> AsyncIterator[Json]:
        return self._envelope.chunks("chat.completion.chunk", self._parts(), {"modality": "text"})

    def _choices(self) -> list[Json]:
        written = self._answers if self._body.wants_text or not self._drawn else []
        return [answer.message() for answer in written] + [answer.picture() for answer in self._drawn]

    async def whole(self) -> Json:
        async for answer, event in self._addressed():
            answer.add(event)
        whole = self._envelope.whole("chat.completion", await asyncio.to_thread(self._choices))
        plan = self._drawn[0].plan.text if self._drawn else ""
        return whole | ({"metrics": {"think_text": plan}} if plan else {})


@router.post("/v1/chat/completions", summary="Answer a conversation", responses=gives(REPLY_KEYS, EVENTS))
@takes(ChatBody)
async def chat_completions(exchange: Current) -> Response:
    body = await exchange.read_json(ChatBody)
    reply = await ChatReply.start(exchange, body)
    return exchange.event_stream(reply.chunks()) if body.stream else JSONResponse(await reply.whole())
