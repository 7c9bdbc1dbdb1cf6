"""Which web pages may call. A browser lets any page open a WebSocket or post a form."""

import re
from ipaddress import ip_address

from starlette.requests import HTTPConnection

from antiphon.protocol.errors import InvalidRequest, LoadError


class ForeignOrigin(InvalidRequest):
    status = 403
    code = "origin_not_allowed"


def read_origin(text: str) -> str:
    """An entry of `--allowed-origins`, as a browser would write it."""
    origin = re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", text.lower().rstrip("/"))
    if not re.fullmatch(r"\*|null|[a-z][\w+.-]*://[^/*\s]+", origin):
        raise LoadError(f"--allowed-origins takes * or origins such as https://example.com, not {text}.")
    return origin


def _is_rebound(connection: HTTPConnection, origin: str) -> bool:
    """Any site can point its own name at loopback, though it cannot then speak TLS."""
    is_unambiguous = re.fullmatch(r"https://.+|http://((.+\.)?localhost|[\d.]+|\[.+\])(:\d+)?", origin)
    return not is_unambiguous and ip_address(connection.scope["server"][0]).is_loopback


def check_origin(connection: HTTPConnection) -> None:
    origin = connection.headers.get("origin", "").lower()
    is_ours = origin.partition("://")[2] == connection.headers.get("host", "?").lower()
    is_ours = is_ours and not _is_rebound(connection, origin)
    # A page cannot forge this header, and a proxy in front cannot mislead it.
    is_ours |= origin.startswith("https:") and connection.headers.get("sec-fetch-site") == "same-origin"
    is_a_site = origin.startswith(("http:", "https:", "null"))  # And not an extension or a desktop app
    if is_a_site and not is_ours and not {origin, "*"} & set(connection.app.state.service.allowed_origins):
        raise ForeignOrigin(f"Pages from {origin[:100]} may not connect: see --allowed-origins.")
