"""The HTTP application, and the routes that describe the server itself."""

import functools
import time

from fastapi import APIRouter, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from antiphon.protocol.errors import AntiphonError, InvalidRequest, NotFound
from antiphon.server import page
from antiphon.server.exchange import Current, error_response
from antiphon.server.metrics.recorder import Metrics
from antiphon.server.middleware.access_log import AccessLog
from antiphon.server.middleware.auth import Auth
from antiphon.server.middleware.request_limits import RequestLimits
from antiphon.server.routes import (
    batches,
    calls,
    chat,
    completions,
    images,
    openapi,
    realtime,
    speech,
    speech_stream,
    transcriptions,
    voices,
)
from antiphon.server.routes.responses import routes as responses
from antiphon.server.routes.responses import socket as responses_socket
from antiphon.server.routes.responses import store
from antiphon.server.schemas.fields import Json
from antiphon.server.service import Service
from antiphon.server.stores.tenants import Shelves

router = APIRouter()
_STARTED = int(time.time())


def _model_card(service: Service, name: str) -> Json:
    card = {"id": name, "object": "model", "created": _STARTED, "owned_by": "antiphon"}
    return card | {"max_model_len": service.info.max_model_len}


@router.api_route("/health", methods=["GET", "HEAD"])
async def health(exchange: Current) -> Response:
    exchange.service.admission.check_open()
    exchange.service.worker.check()
    return JSONResponse({"status": "healthy"})


@router.get("/v1/models")
async def models(exchange: Current) -> Json:
    return {
        "object": "list",
        "data": [_model_card(exchange.service, name) for name in exchange.service.names],
    }


@router.get("/v1/models/{name:path}")
async def model(name: str, exchange: Current) -> Json:
    exchange.service.check_model(name)
    return _model_card(exchange.service, name)


@router.get("/metrics")
async def metrics(exchange: Current) -> Response:
    return Response(await exchange.metrics().render(exchange.service), media_type=CONTENT_TYPE_LATEST)


def build_app(service: Service) -> FastAPI:
    async def explain(request: Request, error: AntiphonError | HTTPException) -> Response:
        if isinstance(error, HTTPException):
            status, kind = error.status_code, NotFound if error.status_code == 404 else InvalidRequest
            error = kind(f"{request.method} {request.url.path}: {error.detail.rstrip('.')}.")
            error.status = status
        return error_response(error, service.conventions)

    handlers = dict.fromkeys((AntiphonError, HTTPException), explain)
    app = FastAPI(title="Antiphon", openapi_url=None, exception_handlers=handlers)  # type: ignore[arg-type]
    app.state.service = service
    app.state.responses = Shelves(store.Store, store.MAX_BYTES)
    # The name is known once the model has loaded.
    app.state.metrics = functools.cache(lambda: Metrics(service.names[0], service.worker.placements))
    app.add_middleware(RequestLimits, service=service)  # Each wraps those before it.
    app.add_middleware(Auth, service=service)
    if origins := service.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Location", "Retry-After", "X-Request-Id"],
        )
    app.add_middleware(AccessLog, service=service)
    app.include_router(router)
    answering = chat, completions, responses, responses_socket, batches, images
    audio = speech, speech_stream, voices, transcriptions
    for module in (*answering, *audio, realtime, calls, page, openapi):
        app.include_router(module.router)
    return app
