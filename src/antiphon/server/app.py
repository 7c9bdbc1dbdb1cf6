"""The HTTP application: its middleware and routes."""

import functools

from fastapi import FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import Response
from starlette.exceptions import HTTPException

from antiphon.protocol.errors import AntiphonError, InvalidRequest, NotFound
from antiphon.server import page
from antiphon.server.exchange import error_response
from antiphon.server.middleware.access_log import AccessLog
from antiphon.server.middleware.auth import Auth
from antiphon.server.middleware.request_limits import RequestLimits
from antiphon.server.openapi import document
from antiphon.server.routes import (
    batches,
    calls,
    chat,
    completions,
    images,
    realtime,
    speech,
    speech_stream,
    status,
    transcriptions,
    voices,
)
from antiphon.server.routes.responses import routes, socket, store
from antiphon.server.service import Service
from antiphon.server.stores.tenants import Shelves

_GENERATION = chat, completions, routes, socket, batches, images
_AUDIO = speech, speech_stream, voices, transcriptions, realtime, calls
_ROUTERS = [module.router for module in (status, *_GENERATION, *_AUDIO, page)]


def build_app(service: Service) -> FastAPI:
    async def explain(request: Request, error: AntiphonError | HTTPException) -> Response:
        if isinstance(error, HTTPException):
            code, kind = error.status_code, NotFound if error.status_code == 404 else InvalidRequest
            error = kind(f"{request.method} {request.url.path}: {error.detail.rstrip('.')}.")
            error.status = code
        return error_response(error, service.conventions)

    handlers = dict.fromkeys((AntiphonError, HTTPException), explain)
    app = FastAPI(title="Antiphon", openapi_url=None, exception_handlers=handlers)  # type: ignore[arg-type]
    app.state.service = service
    app.state.responses = Shelves(store.Store, store.MAX_BYTES)
    endpoints = [route for router in _ROUTERS for route in router.routes]
    app.state.document = functools.cache(functools.partial(document, endpoints))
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
    for router in _ROUTERS:
        app.include_router(router)
    return app
