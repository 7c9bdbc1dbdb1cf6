"""The routes that describe the server itself: /health, /v1/models, /metrics and /openapi.json."""

import time
from contextlib import suppress

from fastapi import APIRouter
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST

from antiphon.protocol.errors import Unavailable
from antiphon.protocol.info import Option
from antiphon.server.exchange import Current
from antiphon.server.openapi import gives
from antiphon.server.schemas.fields import Json
from antiphon.server.service import Service

router = APIRouter()
_STARTED = int(time.time())
_CARD_KEYS = "id object created owned_by max_model_len"


def _model_card(service: Service, name: str) -> Json:
    card = {"id": name, "object": "model", "created": _STARTED, "owned_by": "antiphon"}
    return card | {"max_model_len": service.info.max_model_len}


@router.head("/health", include_in_schema=False)
@router.get("/health", summary="Whether a request would be served now", responses=gives("status"))
async def health(exchange: Current) -> Response:
    exchange.service.admission.check_open()
    exchange.service.worker.check()
    return JSONResponse({"status": "healthy"})


@router.get("/v1/models", summary="List the model's names", responses=gives("object data"))
async def models(exchange: Current) -> Json:
    service = exchange.service
    return {"object": "list", "data": [_model_card(service, name) for name in service.names]}


@router.get("/v1/models/{name:path}", summary="Describe the model", responses=gives(_CARD_KEYS))
async def model(name: str, exchange: Current) -> Json:
    exchange.service.check_model(name)
    return _model_card(exchange.service, name)


@router.get("/metrics", summary="Prometheus metrics", response_class=PlainTextResponse)
async def metrics(exchange: Current) -> Response:
    service = exchange.service
    text = service.metrics.render(
        await service.worker.loads(), service.conversations, service.admission.refusals
    )
    return Response(text, media_type=CONTENT_TYPE_LATEST)


@router.get("/openapi.json", include_in_schema=False)
def openapi(exchange: Current) -> Response:
    options: tuple[Option, ...] = ()
    with suppress(Unavailable):  # Until it has loaded, the model's own fields are unknown.
        options = exchange.service.info.options
    return JSONResponse(exchange.http.app.state.document(options))
