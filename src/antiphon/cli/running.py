"""Runs the HTTP server, from its first connection to its last."""

import asyncio
import logging
import signal
import socket
import time
from collections.abc import Callable
from types import FrameType

import uvicorn

from antiphon.cli.connections import Connection, ShortageLog, raise_descriptor_limit
from antiphon.cli.listening import Tls
from antiphon.media.voice_activity import load_network
from antiphon.protocol.errors import AntiphonError
from antiphon.protocol.limits import MAX_EVENT_BYTES
from antiphon.server.app import build_app
from antiphon.server.routes.calls import hang_up_all
from antiphon.server.service import Service

_GRACE_SECONDS = 3  # After Ctrl-C, for requests under way to finish
_QUIET_SECONDS = 0.3  # A conversation may be between two steps of one answer.
logger = logging.getLogger(__name__)


class Server(uvicorn.Server):
    """Answers while the model loads. When told to stop, it ends requests by ways that print nothing."""

    def __init__(
        self, service: Service, tls: Tls | None, drain_seconds: float, greeting: Callable[[], str]
    ) -> None:
        config = uvicorn.Config(
            build_app(service),
            log_config=None,
            log_level="warning",
            lifespan="off",
            http=Connection,
            ws="websockets-sansio",
            ws_max_size=2 * MAX_EVENT_BYTES,  # So that an event somewhat over gets an answer
            ws_ping_timeout=None,  # A pong may queue behind sound. The idle limit ends dead connections.
            ws_per_message_deflate=False,  # Sound hardly shrinks, and the model needs the cores.
        )
        config.load()
        config.ssl = tls.context if tls else None
        super().__init__(config)
        self._service = service
        self._tls = tls
        self._greeting = greeting
        self._drain_seconds = drain_seconds
        self.failure: AntiphonError | None = None

    async def _announce(self) -> None:
        try:
            await asyncio.to_thread(load_network)  # A first conversation would stall the others for it.
            await asyncio.wrap_future(self._service.worker.ready)
            self._tell_of_stray_voices()
            print(self._greeting(), flush=True)
        except AntiphonError as error:
            self.failure, self.should_exit = error, True

    def _tell_of_stray_voices(self) -> None:
        """As after a change of key, which must not look like their loss."""
        service, tenants = self._service, [*self._service.tenants.values()]
        for folder in service.saved_voices.strays(tenants) if service.info.clones_voices else ():
            homes = ", ".join(str(folder.parent / tenant) for tenant in tenants or [""])
            logger.warning(
                "The voices in %s were saved with a key that this server lacks. To use them, move them to "
                "the folder of one that it has: %s",
                folder,
                homes,
            )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        raise_descriptor_limit()
        asyncio.get_running_loop().set_exception_handler(ShortageLog())
        await super().startup(sockets)

    async def main_loop(self) -> None:
        chores = [self._announce(), *([self._tls.refresh()] if self._tls else [])]
        tasks = [asyncio.create_task(chore) for chore in chores]
        await super().main_loop()
        for task in tasks:
            task.cancel()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT:
            self._drain_seconds = 0 if self.should_exit else min(self._drain_seconds, _GRACE_SECONDS)
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        service, began = self._service, time.monotonic()
        service.admission.is_draining, busy_at = True, began

        async def wait_while(condition: Callable[[], bool]) -> None:
            while condition() and time.monotonic() < began + self._drain_seconds:
                await asyncio.sleep(0.05)

        def is_answering() -> bool:
            nonlocal busy_at
            if service.admission.tickets or service.worker.is_busy:
                busy_at = time.monotonic()
            return time.monotonic() - busy_at < _QUIET_SECONDS

        await wait_while(is_answering)  # uvicorn would close sockets at once, in mid-sentence.
        await hang_up_all()
        draining = asyncio.create_task(super().shutdown(sockets))
        await wait_while(lambda: not draining.done())
        service.worker.close()  # Whoever still reads gets an error.
        await asyncio.wait([draining], timeout=1)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.wait([draining, *self.server_state.tasks])
