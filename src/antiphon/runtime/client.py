"""The API process's handle on a worker. It imports no model and no torch."""

import asyncio
import atexit
import contextlib
import itertools
import queue
import subprocess
import sys
import threading
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from antiphon.runtime.protocol import (
    WINDOW,
    AskLoad,
    Cancel,
    Emitted,
    Ended,
    HaveRead,
    More,
    Submit,
    read_messages,
    write_message,
)
from antiphon.types.config import EngineConfig, Load, ModelInfo
from antiphon.types.duplex import DuplexRequest, Unit
from antiphon.types.errors import AntiphonError, LoadError, Unavailable
from antiphon.types.events import Event
from antiphon.types.requests import Request


def _running(future: Future[Any]) -> Future[Any]:
    future.set_running_or_notify_cancel()  # A waiter who gives up must not cancel it.
    return future


class WorkerClient:
    """Starts loading at once. It can be used from any thread and any event loop."""

    def __init__(self, config: EngineConfig) -> None:
        self.ready: Future[ModelInfo] = _running(Future())
        self._gone: str | None = None  # Why the worker is no more
        self._lock = threading.Lock()
        self._request_ids = itertools.count()
        self._inboxes: dict[int, Callable[[Emitted | Ended], object]] = {}
        self._load_questions: deque[Future[Load]] = deque()
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        # Not multiprocessing, which would import the user's script again. -P keeps their folder off the path.
        command = [sys.executable, "-P", "-m", "antiphon.worker"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdout
        read_messages(self._process.stdout, self._receive)
        threading.Thread(target=self._write, name="pipe", daemon=True).start()
        self._outbox.put(config)
        atexit.register(self.close)

    def check(self) -> None:
        if self._gone or not self.ready.done() or self.ready.exception():
            raise Unavailable(self._gone or "The model is still loading.")

    @property
    def info(self) -> ModelInfo:
        self.check()
        return self.ready.result()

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
        submission = Submit.of(request_id, request)
        with self._lock:
            self.check()
            self._inboxes[request_id] = lambda message: loop.call_soon_threadsafe(inbox.put_nowait, message)
        self._outbox.put(submission)
        del request, submission  # Its media may be large, and the worker has them now.
        if abort:
            abort.add_done_callback(lambda _: self._outbox.put(Cancel(request_id)))
        try:
            for count in itertools.count(1):
                message = await inbox.get()
                if isinstance(message, Ended):
                    if message.error:
                        raise message.error
                    return
                if count % (WINDOW // 2) == 0:
                    self._outbox.put(HaveRead(request_id, WINDOW // 2))
                yield message.event
                if next_unit:
                    self._outbox.put(More(request_id, await next_unit()))
        finally:
            if self._inboxes.pop(request_id, None):
                self._outbox.put(Cancel(request_id))

    async def load(self) -> Load:
        answer = _running(Future())
        with self._lock:
            self.check()
            self._load_questions.append(answer)
        self._outbox.put(AskLoad())
        return await asyncio.wrap_future(answer)

    def close(self) -> None:
        atexit.unregister(self.close)
        self._process.kill()  # A worker holds nothing that needs saving.
        self._process.wait()
        self._lose("The model has been shut down.")

    def _write(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin as pipe:  # The reader reports a lost worker.
            while (message := self._outbox.get()) is not None:
                write_message(pipe, message)
                del message

    def _receive(self, messages: list[object] | None) -> None:
        if messages is None:
            self._lose(f"The model's worker process stopped with exit status {self._process.wait()}.")
            return
        with self._lock:
            for message in () if self._gone else messages:
                match message:
                    case Emitted() | Ended():
                        self._deliver(message)
                    case Load():
                        self._load_questions.popleft().set_result(message)
                    case ModelInfo():
                        self.ready.set_result(message)
                    case AntiphonError():
                        self.ready.set_exception(message)

    def _deliver(self, message: Emitted | Ended) -> None:
        find = self._inboxes.pop if isinstance(message, Ended) else self._inboxes.get
        if deliver := find(message.request_id, None):
            with contextlib.suppress(RuntimeError):  # The reader's event loop has closed.
                deliver(message)

    def _lose(self, reason: str) -> None:
        with self._lock:
            self._gone = self._gone or reason
            if not self.ready.done():
                self.ready.set_exception(LoadError(reason))
            for request_id in list(self._inboxes):
                self._deliver(Ended(request_id, Unavailable(reason)))
            while self._load_questions:
                self._load_questions.popleft().set_exception(Unavailable(reason))
        self._outbox.put(None)
