"""`/v1/responses`: create one, whole or streamed, and read or delete a stored one."""

from collections.abc import AsyncIterator
from dataclasses import replace

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response

from antiphon.api.exchange import Current
from antiphon.api.fields import Json, blaming, read_json_body
from antiphon.api.responses.body import ResponseBody, in_our_words
from antiphon.api.responses.items import answered, read_items
from antiphon.api.responses.reply import Reply
from antiphon.api.responses.store import Store
from antiphon.types.errors import AntiphonError, InvalidRequest
from antiphon.types.events import Finished

router = APIRouter()
_store = Store()


@router.post("/v1/responses")
async def create(exchange: Current) -> Response:
    service, body = exchange.service, ResponseBody.read(read_json_body(await exchange.http.body()))
    service.check_model(body.model)
    with blaming("previous_response_id"):
        history = _store.get(body.previous_response_id).messages if body.previous_response_id else ()
    with in_our_words():
        request = body.typed(service)
        messages = await read_items(service, body.items, history, _store.item)
        if not (messages or request.messages):
            raise InvalidRequest("`input` must hold at least one item.", "input")
        started, events = await exchange.start(replace(request, messages=request.messages + messages))
    reply = Reply(body, service.names[0], len(started.prompt_token_ids))

    async def steps() -> AsyncIterator[Json]:
        for step in reply.opening():
            yield step
        try:
            async for event in events:
                made = list(reply.add(event))
                if body.store and isinstance(event, Finished):  # Before the client can ask for it
                    _store.add(reply.response, messages + answered(reply.response["output"]))
                for step in made:
                    yield step
        except AntiphonError as error:
            if not body.stream:
                raise
            for step in reply.fail(error):
                yield step

    if body.stream:
        return exchange.event_stream(steps(), ends_with_done=False, named=True)
    async for _ in steps():
        pass
    return JSONResponse(reply.response)


@router.get("/v1/responses/{response_id}")
async def retrieve(response_id: str, exchange: Current) -> Response:
    if exchange.http.query_params.get("stream", "false") != "false":
        raise InvalidRequest("A stored response cannot be streamed again.", "stream", "unsupported_parameter")
    return Response(_store.get(response_id).encoded, media_type="application/json")


@router.delete("/v1/responses/{response_id}")
async def delete(response_id: str) -> Json:
    _store.delete(response_id)
    return {"id": response_id, "object": "response", "deleted": True}
