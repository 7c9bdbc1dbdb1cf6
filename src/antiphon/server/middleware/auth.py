"""Who may call: keys, and which web pages."""

import hmac
import re
import socket

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from antiphon.protocol.caller import TENANT
from antiphon.protocol.errors import AntiphonError
from antiphon.server.exchange import error_response
from antiphon.server.middleware.origins import ForeignOrigin, check_origin
from antiphon.server.service import Service
from antiphon.server.stores.client_secrets import BadKey, maker_of

# Probes, scrapers and the page's own files. Whatever is not listed needs a key.
OPEN_PATHS = re.compile(r"/(health|metrics|openapi\.json|page/[\w-]+\.\w+)?")
_KEY_PROTOCOL = "openai-insecure-api-key."
_HARMLESS_PATHS = re.compile(r"/(health|page/[\w-]+\.\w+)?")
# No site owns these.
_UNREGISTRABLE = re.compile(
    r"(.+\.)?(localhost|local|localdomain|internal|lan|svc|arpa)\.?|[^.]+|[\d.]+|\[.+\]"
)


def offered_key(connection: HTTPConnection) -> str:
    """A browser can set no header on a WebSocket, so it sends its key as a subprotocol."""
    for protocol in connection.scope.get("subprotocols", ()):
        if protocol.startswith(_KEY_PROTOCOL):
            return protocol.removeprefix(_KEY_PROTOCOL)
    scheme, _, key = connection.headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def opens_a_conversation(connection: HTTPConnection) -> bool:
    scope = connection.scope
    if scope["type"] == "websocket":
        return scope["path"] in ("/v1/realtime", "/v1/duplex") and not connection.query_params.get("call_id")
    return scope["path"] == "/v1/realtime/calls"


class Auth:
    """Middleware. It decides before the body is read."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            tenant = self._check(HTTPConnection(scope))
        except AntiphonError as error:
            return await error_response(error, self._service.conventions)(scope, receive, send)
        token = TENANT.set(tenant)
        try:
            await self._app(scope, receive, send)
        finally:
            TENANT.reset(token)

    def _check(self, connection: HTTPConnection) -> str:
        """Returns the caller's tenant."""
        keys, offered = self._service.api_keys, offered_key(connection)
        for key, tenant in self._service.tenants.items():
            if hmac.compare_digest(key, offered.encode("latin-1", "replace")):
                return tenant  # No other site's page could know it.
        if keys and offered.startswith("ek_") and opens_a_conversation(connection):
            return maker_of(offered)
        if _HARMLESS_PATHS.fullmatch(connection.scope["path"]):
            return ""
        check_origin(connection)
        if not keys:
            self._check_host(connection)
        elif not OPEN_PATHS.fullmatch(connection.scope["path"]):
            problem = "That is not this server's API key" if offered else "This server needs an API key"
            raise BadKey(f"{problem}: send the header `Authorization: Bearer KEY`.")
        return ""

    def _check_host(self, connection: HTTPConnection) -> None:
        """A site that points its own name at loopback can read from it, and a GET then has no Origin.

        It must name our very port, where a proxy in front names its own.
        """
        service, host = self._service, connection.headers.get("host", "").lower()
        name, _, port = host.rpartition(":") if re.search(r":\d+$", host) else (host, "", "80")
        is_direct = connection.scope["scheme"] in ("http", "ws") and port == str(service.loopback_port)
        if (
            not is_direct
            or not name
            or _UNREGISTRABLE.fullmatch(name)
            or name == socket.gethostname().lower()
        ):
            return
        if not {f"http://{host}", "*"} & {*service.allowed_origins}:
            raise ForeignOrigin(f"This server is not known as http://{host[:100]}: see --allowed-origins.")
