"""Gives each request an id, and a line in the log."""

import logging
import re
import secrets
import time
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.utils import ClientDisconnected

from antiphon.logs import REQUEST_ID, explained
from antiphon.server.exchange import error_response
from antiphon.server.service import Service

access_log = logging.getLogger("antiphon.access")
_HEADS = ("http.response.start", "websocket.http.response.start", "websocket.accept")
_USABLE_ID = re.compile(r"[\w.:=-]{1,128}", re.ASCII)
_FIELD = re.compile(r"metadata|logit_bias|[\w.]{0,100}", re.ASCII)  # The keys of those two are the client's.


def _cause(code: str, param: str | None) -> str:
    field = _FIELD.match(param or "")
    return f" {code} {field[0] if field else ''}".rstrip()


class AccessLog:
    """The outermost middleware, and so also the last resort for a failure."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _USABLE_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"
        began, status, ending = time.monotonic(), None, " unfinished" if scope["type"] == "http" else ""

        async def labelling(message: Message) -> None:
            nonlocal status, ending
            if message["type"] in _HEADS:
                status = message.get("status", 101)
                headers = [*(message.get("headers") or ()), (b"x-request-id", request_id.encode())]
                message = {**message, "headers": headers}
            elif message["type"] == "http.response.body" and not message.get("more_body"):
                ending = ""
            await send(message)

        token = REQUEST_ID.set(request_id)
        try:
            await self._app(scope, receive, labelling)
        except ClientDisconnected:
            pass  # Before a socket's handshake was answered
        except Exception as error:
            response = error_response(explained(error), self._service.conventions)
            if status is None:
                await response(scope, receive, labelling)
        finally:
            if scope["path"].startswith("/v1"):  # Never the query, where a client may have put a key
                client, method = (scope.get("client") or "-")[0], scope.get("method", "WebSocket")
                path, seconds = quote(scope["path"][:100], errors="replace"), time.monotonic() - began
                ending += _cause(*scope["refusal"]) if "refusal" in scope else ""
                access_log.info("%s %s %s %s %.3f s%s", client, method, path, status or "-", seconds, ending)
            REQUEST_ID.reset(token)
