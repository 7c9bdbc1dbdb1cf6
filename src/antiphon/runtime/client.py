"""The API process's handle on a worker. It imports no model and no torch."""

import asyncio
import atexit
import contextlib
import itertools
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from antiphon.runtime.defaults import with_configured
from antiphon.runtime.process import WorkerProcess
from antiphon.runtime.protocol import WINDOW, AskLoad, Cancel, Emitted, Ended, HaveRead, More, Submit
from antiphon.runtime.supervisor import Supervisor
from antiphon.types.config import EngineConfig, Load, ModelInfo
from antiphon.types.duplex import DuplexRequest, Unit
from antiphon.types.errors import AntiphonError, LoadError, Unavailable
from antiphon.types.events import Event
from antiphon.types.limits import MAX_STEP_SECONDS
from antiphon.types.requests import Request

_LOAD_SECONDS = 3  # A worker answers between steps, and a scrape must not wait for a long one.


def _running(future: Future[Any]) -> Future[Any]:
    future.set_running_or_notify_cancel()  # A waiter who gives up must not cancel it.
    return future


class WorkerClient:
    """Starts loading at once. It can be used from any thread and any event loop."""

    def __init__(self, config: EngineConfig, max_step_seconds: float = MAX_STEP_SECONDS) -> None:
        self.config = config
        self.ready: Future[ModelInfo] = _running(Future())
        self._send: Callable[[object], None] | None = None
        self._absence = "The model is still loading."  # Why there is nobody to send to
        self._info: ModelInfo | None = None
        self._is_closed = False
        self._lock = threading.Lock()
        self._request_ids = itertools.count()
        self._inboxes: dict[int, Callable[[Emitted | Ended], object]] = {}
        self._last_load = Load(0, 0, 0, 0, 0, 0, 0, 0)
        self._load_questions: list[Future[None]] = []
        self._supervisor = Supervisor(partial(WorkerProcess, config), self, max_step_seconds)
        atexit.register(self.close)

    def check(self) -> Callable[[object], None]:
        """Raises unless a worker is serving. What is sent by the result never reaches a later one."""
        if not (send := self._send):
            raise Unavailable(self._absence)
        return send

    @property
    def info(self) -> ModelInfo:
        """It stays known while a worker is replaced."""
        if not self._info:
            raise Unavailable(self._absence)
        return self._info

    @property
    def is_busy(self) -> bool:
        return bool(self._inboxes)

    @property
    def restarts(self) -> int:
        return self._supervisor.restarts

    async def run(
        self,
        request: Request | DuplexRequest,
        abort: asyncio.Future[None] | None = None,
        next_unit: Callable[[], Awaitable[Unit]] | None = None,
    ) -> AsyncGenerator[Event, None]:
        """The request's events. Closing the generator, or resolving `abort`, cancels the work.

        After each event of a duplex conversation, the model is given `next_unit`.
        """
        loop, request_id = asyncio.get_running_loop(), next(self._request_ids)
        inbox: asyncio.Queue[Emitted | Ended] = asyncio.Queue()
        submission = Submit.of(request_id, with_configured(request, self.config, self.info))
        with self._lock:
            send = self.check()
            self._inboxes[request_id] = lambda message: loop.call_soon_threadsafe(inbox.put_nowait, message)
        send(submission)
        del request, submission  # Its media may be large, and the worker has them now.
        if abort:
            abort.add_done_callback(lambda _: send(Cancel(request_id)))
        try:
            for count in itertools.count(1):
                message = await inbox.get()
                if isinstance(message, Ended):
                    if message.error:
                        raise message.error
                    return
                if count % (WINDOW // 2) == 0:
                    send(HaveRead(request_id, WINDOW // 2))
                yield message.event
                if next_unit:
                    send(More(request_id, await next_unit()))
        finally:
            if self._inboxes.pop(request_id, None):
                send(Cancel(request_id))

    async def load(self) -> Load:
        """The last that is known, if the worker is away or deep in a step."""
        answer, _ = _running(Future()), self.info
        with self._lock:
            if not self._send:
                return self._last_load
            self._load_questions.append(answer)
            self._send(AskLoad())
        await asyncio.wait([asyncio.wrap_future(answer)], timeout=_LOAD_SECONDS)
        return self._last_load

    def close(self) -> None:
        atexit.unregister(self.close)
        self._lose(LoadError("The model has been shut down."), is_closed=True)
        self._supervisor.close()

    def on_ready(self, info: ModelInfo, send: Callable[[object], None]) -> None:
        with self._lock:
            if not self._is_closed:
                self._send, self._info = send, info
                if not self.ready.done():
                    self.ready.set_result(info)

    def on_messages(self, messages: list[object]) -> None:
        with self._lock:
            for message in messages if self._send else ():
                match message:
                    case Emitted() | Ended():
                        self._deliver(message)
                    case Load():
                        self._last_load = message
                        self._load_questions.pop(0).set_result(None)

    def on_loss(self, error: AntiphonError) -> None:
        self._lose(error, is_closed=False)

    def _deliver(self, message: Emitted | Ended) -> None:
        find = self._inboxes.pop if isinstance(message, Ended) else self._inboxes.get
        if deliver := find(message.request_id, None):
            with contextlib.suppress(RuntimeError):  # The reader's event loop has closed.
                deliver(message)

    def _lose(self, error: AntiphonError, is_closed: bool) -> None:
        with self._lock:
            if self._is_closed:
                return
            comes_back = self.ready.done() and not is_closed
            self._absence = error.message + (" It is being restarted." if comes_back else "")
            self._send, self._is_closed = None, not comes_back
            if not self.ready.done():
                self.ready.set_exception(error)
            for request_id in list(self._inboxes):
                self._deliver(Ended(request_id, Unavailable(self._absence)))
            self._last_load = replace(self._last_load, requests=0, waiting=0, open_streams=0, pages_held=0)
            while self._load_questions:
                self._load_questions.pop().set_result(None)
