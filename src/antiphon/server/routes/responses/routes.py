"""`/v1/responses`: create one, whole or streamed, and read or delete a stored one."""

from collections.abc import AsyncIterator

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response

from antiphon.protocol.errors import AntiphonError, InvalidRequest
from antiphon.server.exchange import Current, Exchange
from antiphon.server.openapi import EVENTS, gives, takes
from antiphon.server.routes.responses.body import ResponseBody
from antiphon.server.routes.responses.reply import respond
from antiphon.server.routes.responses.store import Store
from antiphon.server.schemas.fields import Json

router = APIRouter()
_KEYS = "id status output"


def _store(exchange: Exchange) -> Store:
    return exchange.http.app.state.responses.current()


@router.post("/v1/responses", summary="Create a response", responses=gives(_KEYS, EVENTS))
@takes(ResponseBody)
async def create(exchange: Current) -> Response:
    body = await exchange.read_json(ResponseBody)
    reply, steps = await respond(exchange, body, _store(exchange))

    async def stream() -> AsyncIterator[Json]:
        try:
            async for step in steps:
                yield step
        except AntiphonError as error:
            for step in reply.fail(error):
                yield step

    if body.stream:
        return exchange.event_stream(stream(), ends_with_done=False, named=True)
    async for _ in steps:
        pass
    return JSONResponse(reply.response)


@router.get("/v1/responses/{response_id}", summary="Read a stored response", responses=gives(_KEYS))
async def retrieve(response_id: str, exchange: Current) -> Response:
    if exchange.http.query_params.get("stream", "false") != "false":
        raise InvalidRequest("A stored response cannot be streamed again.", "stream", "unsupported_parameter")
    return Response(_store(exchange).get(response_id).encoded, media_type="application/json")


@router.delete(
    "/v1/responses/{response_id}", summary="Delete a stored response", responses=gives("id deleted")
)
async def delete(response_id: str, exchange: Current) -> Json:
    _store(exchange).delete(response_id)
    return {"id": response_id, "object": "response", "deleted": True}
