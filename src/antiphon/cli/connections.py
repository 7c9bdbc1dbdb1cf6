"""Keeps connections that ask for nothing from using up the process's file descriptors."""

import asyncio
import errno
import logging
import resource
import time
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from antiphon.protocol.limits import MAX_SILENT_SECONDS

_DESCRIPTORS = 65_536
_REPEAT_SECONDS = 600
logger = logging.getLogger(__name__)


class Connection(H11Protocol):
    """uvicorn waits for a request's head for ever, except for the first byte after a reply."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_request()

    def on_response_complete(self) -> None:
        self._expect_request()  # First, since a pipelined request begins in the call below.
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        super().connection_lost(exc)

    def _expect_request(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(MAX_SILENT_SECONDS, self._close_if_after, self.cycle)

    def _close_if_after(self, last_request: object) -> None:
        if self.cycle is last_request and self in self.connections:  # A WebSocket has left them.
            self.transport.close()


def raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # A system may have a lower ceiling than it reports.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class ShortageLog:
    """The event loop's exception handler. Its own logs a traceback for each connection that must wait."""

    def __init__(self) -> None:
        self._quiet_until = 0.0

    def __call__(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if getattr(context.get("exception"), "errno", None) not in (errno.EMFILE, errno.ENFILE):
            loop.default_exception_handler(context)
        elif (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _REPEAT_SECONDS
            logger.error("The server is out of file descriptors (ulimit -n), so new connections must wait.")
