"""Makes one response, for HTTP and for the WebSocket alike."""

from collections.abc import AsyncIterator
from dataclasses import replace

from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.events import Event, Finished
from antiphon.server.exchange import Work
from antiphon.server.routes.responses.body import ResponseBody, in_our_words
from antiphon.server.routes.responses.items import answered, read_items
from antiphon.server.routes.responses.reply import ResponseBuilder
from antiphon.server.routes.responses.store import Store
from antiphon.server.schemas.fields import Json, blaming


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
