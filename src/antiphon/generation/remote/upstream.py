"""The other server's HTTP: its streams, and its failures as sentences that never hold its key."""

import asyncio
import json
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx

from antiphon.protocol.errors import (
    AntiphonError,
    BadGateway,
    InvalidRequest,
    LimitExceeded,
    LoadError,
    Overloaded,
)

Json = dict[str, Any]
KEY_VARIABLE = "ANTIPHON_TEXT_MODEL_KEY"
_CONNECT_SECONDS, _CLOSING_SECONDS = 10, 0.05
_MOST_BYTES = 2**24  # Of an event, an error or a list of models
_TOO_LONG = re.compile(r"context[ _](length|size|window)|prompt is too long|too many tokens", re.I)


def _address(url: str) -> httpx.URL:
    """No message repeats the URL whole, since it may hold a secret."""
    try:
        address = httpx.URL(url.strip())
    except httpx.InvalidURL:
        address = httpx.URL()
    if address.scheme not in ("http", "https") or not address.host:
        raise LoadError("--text-model-url must look like http://localhost:11434/v1.")
    if address.userinfo:
        raise LoadError(f"--text-model-url must hold no password: put the key in {KEY_VARIABLE}.")
    return address.copy_with(path=address.path.rstrip("/").removesuffix("/chat/completions"))


class Upstream:
    def __init__(self, url: str, timeout: float) -> None:
        self._address, self._timeout = _address(url), timeout
        self.shown = str(self._address.copy_with(query=None, fragment=None))
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise LoadError(f"{KEY_VARIABLE} holds a character that no key has.")
        self.client = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            # Admission bounds the requests. A connection that is kept spares each turn a handshake.
            limits=httpx.Limits(max_connections=None, keepalive_expiry=60),
            trust_env=self._address.host not in ("localhost", "127.0.0.1", "::1"),  # No proxy reaches those.
        )

    async def get(self, path: str) -> Any:
        async with self._asking("GET", path) as response:
            return self._parsed(await self._body(response))

    @asynccontextmanager
    async def stream(self, path: str, body: Json) -> AsyncIterator[AsyncIterator[Json]]:
        """Entered once the request is accepted. Leaving it closes the connection, which stops the work."""
        async with self._asking("POST", path, json.dumps(body).encode()) as response:
            yield self._events(response)

    @asynccontextmanager
    async def _asking(
        self, method: str, path: str, body: bytes | None = None
    ) -> AsyncIterator[httpx.Response]:
        address = self._address.copy_with(path=self._address.path.rstrip("/") + path)
        request = self.client.build_request(
            method, address, content=body, headers={"Content-Type": "application/json"}
        )
        async with self._waiting():
            response = await self.client.send(request, stream=True)
        try:
            if response.status_code != 200:
                raise self._failure(response.status_code, await self._body(response))
            yield response
        finally:
            await response.aclose()

    @asynccontextmanager
    async def _waiting(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._timeout):
                yield
        except TimeoutError:
            message = f"The text model's server stalled for {self._timeout:g} seconds (--text-model-timeout)."
            raise BadGateway(message, code="upstream_timeout") from None
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            cause = (
                "its certificate is not trusted" if "CERTIFICATE" in str(error) else "the connection failed"
            )
            raise BadGateway(f"The text model's server could not be reached: {cause}.") from None
        except httpx.HTTPError:
            raise BadGateway("The text model's server broke off the connection.") from None

    async def _body(self, response: httpx.Response) -> bytes:
        body = bytearray()
        async with self._waiting():
            async for piece in response.aiter_bytes():
                body += piece
                self._check_size(body)
        return bytes(body)

    async def _events(self, response: httpx.Response) -> AsyncIterator[Json]:
        lines = self._lines(response)
        while True:
            async with self._waiting():  # Comments keep a connection open, and are no progress.
                while (line := await anext(lines, None)) is not None and not line.startswith(
                    (b"data:", b"error:")
                ):
                    pass
            if line is None:
                return
            field, _, data = line.partition(b":")
            if data.strip() == b"[DONE]":
                with suppress(TimeoutError, httpx.HTTPError):  # Read to its end, the connection is kept.
                    async with asyncio.timeout(_CLOSING_SECONDS):
                        [_ async for _ in lines]
                return
            if data.strip():
                event = self._parsed(data)
                if field == b"error" or not isinstance(event, dict) or event.get("error"):
                    raise self._failure(0, data)
                yield event

    async def _lines(self, response: httpx.Response) -> AsyncIterator[bytes]:
        """httpx's own `aiter_lines` would also break at U+2028, which JSON may hold as it is."""
        unfinished = bytearray()
        async for piece in response.aiter_bytes():
            *ends, beginning = piece.split(b"\n")
            for end in ends:
                yield bytes(unfinished + end)
                unfinished.clear()
            unfinished += beginning
            self._check_size(unfinished)

    @staticmethod
    def _check_size(data: bytearray) -> None:
        if len(data) > _MOST_BYTES:
            raise BadGateway(f"The text model's server sent over {_MOST_BYTES:,} bytes in one piece.")

    @staticmethod
    def _parsed(data: bytes) -> Any:
        try:
            return json.loads(data.decode(errors="replace"))
        except (ValueError, RecursionError):
            raise BadGateway("The text model's server sent something that is not JSON.") from None

    def _failure(self, status: int, body: bytes) -> AntiphonError:
        """A status of 0 is for an error within a stream."""
        if status in (401, 403):  # Not quoted: hosted servers repeat a part of the key.
            advice = f"check {KEY_VARIABLE}" if self._key else f"set {KEY_VARIABLE}"
            return BadGateway(
                f"The text model's server refused access ({status}): {advice}.", code="upstream_auth"
            )
        told: Any = None
        with suppress(BadGateway):
            told = self._parsed(body)
        while isinstance(told, dict | list) and told:
            told = (
                told[0]
                if isinstance(told, list)
                else told.get("error") or told.get("message") or told.get("detail")
            )
        cause = " ".join((told if isinstance(told, str) else "").split())
        cause = (cause.replace(self._key, "…") if self._key else cause)[:300].rstrip(".")
        verb = f"answered {status}" if status else "failed"
        message = f"The text model's server {verb}: {cause or 'it gave no cause'}."
        if status == 429:
            return Overloaded(message, code="upstream_rate_limit")
        if _TOO_LONG.search(cause):
            return LimitExceeded(message, code="context_length_exceeded")
        return InvalidRequest(message) if status in (400, 413, 422) else BadGateway(message)
