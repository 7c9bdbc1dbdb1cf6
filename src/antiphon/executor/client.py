"""The API process's handle on its workers. It imports no model and no torch."""

import asyncio
import atexit
import contextlib
import itertools
import logging
import sys
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from antiphon.executor.affinity import Marks, marks_of
from antiphon.executor.defaults import with_configured
from antiphon.executor.messages import AskLoad, Cancel, Emitted, Ended, More, Submit
from antiphon.executor.pins import Agreement
from antiphon.executor.placement import placed
from antiphon.executor.process import WorkerProcess
from antiphon.executor.router import Line, Router
from antiphon.executor.supervisor import Link, Supervisor
from antiphon.protocol.config import EngineConfig, Load, Pins, Placement
from antiphon.protocol.duplex import DuplexRequest, Unit
from antiphon.protocol.errors import AntiphonError, LoadError, Unavailable
from antiphon.protocol.events import Event
from antiphon.protocol.info import ModelInfo
from antiphon.protocol.limits import MAX_STEP_SECONDS
from antiphon.protocol.parts import Audio
from antiphon.protocol.requests import Request

_LOAD_SECONDS = 3  # A worker answers between steps, and a scrape must not wait for a long one.
_NO_LOAD = Load(0, 0, 0, 0, 0, 0, 0, 0)
# The worker that made the event which `run` yielded last
SOURCE: ContextVar[Placement | None] = ContextVar("source", default=None)
_Begin = Callable[[EngineConfig, Callable[[Any], None]], Link]


def _running(future: Future[Any]) -> Future[Any]:
    future.set_running_or_notify_cancel()  # A waiter who gives up must not cancel it.
    return future


class WorkerReport(NamedTuple):
    placement: Placement
    load: Load  # The last that is known, if the worker is away or deep in a step
    is_up: bool
    restarts: int


class _Replica:
    """One placement, through all the lives of its worker."""

    def __init__(self, client: "WorkerClient", index: int, config: EngineConfig) -> None:
        self._client, self._index, self._config, self.placement = client, index, config, config.placement
        self.line: Line | None = None
        self.info: ModelInfo | None = None
        self.absence = "The model is still loading."
        self.load = _NO_LOAD
        self.questions: list[Future[None]] = []
        self.supervisor: Supervisor
        self.has_settled = threading.Event()  # It has loaded, or failed to.

    def launch(self, begin: _Begin, deliver: Callable[[Any], None]) -> Link:
        """A worker sizes itself by what is free, so those that share a device load in turn."""
        for elder in self._client._replicas[: self._index]:
            if {*elder.placement.devices} & {*self.placement.devices}:
                elder.has_settled.wait()

        def sift(messages: list[object] | None) -> None:
            match messages:
                case [Pins() as pins]:
                    self._client._agreement.record(self._index, pins)
                case _:
                    deliver(messages)

        return begin(self._client._agreement.pinned(self._index, self._config), sift)

    def on_ready(self, info: ModelInfo, send: Callable[[object], None]) -> None:
        self._client._gain(self, info, Line(self.placement.stages, send))
        self._settle()

    def on_messages(self, messages: list[object]) -> None:
        self._client._receive(self, messages)

    def on_loss(self, error: AntiphonError) -> None:
        self._client._lose(self, error)

    def leave(self, absence: str) -> list[Line]:
        line, self.line, self.absence = self.line, None, absence
        self.load = _NO_LOAD  # The next worker counts from 0.
        self._settle()
        while self.questions:
            self.questions.pop().set_result(None)
        return [line] if line else []

    def _settle(self) -> None:
        self._client._agreement.record(self._index)
        self.has_settled.set()


class WorkerClient:
    """Starts loading at once. It can be used from any thread and any event loop."""

    def __init__(self, config: EngineConfig, max_step_seconds: float = MAX_STEP_SECONDS) -> None:
        if sys.platform == "win32":  # Workers rely on process groups, signals and resource limits.
            raise LoadError("On Windows, Antiphon serves models only under WSL: see `wsl --install`.")
        self.config = config
        self.ready: Future[ModelInfo] = _running(Future())
        self._info: ModelInfo | None = None
        self._is_closed = False
        self._lock = threading.RLock()  # The garbage collector may end an abandoned request at any moment.
        self._request_ids = itertools.count()
        configs = placed(config)
        self.placements = [each.placement for each in configs]
        self._agreement = Agreement(self.placements)
        stages = range(1 + max(each.stages[-1] for each in self.placements))
        self._replicas = [_Replica(self, index, each) for index, each in enumerate(configs)]
        self._copies = [sum(stage in each.placement.stages for each in configs) for stage in stages]
        self._router = Router(self._copies, self._absence)
        self._cluster = None
        launches: list[_Begin] = [WorkerProcess] * len(configs)
        if config.distributed_executor_backend == "ray":
            from antiphon.executor.on_ray.cluster import Cluster

            self._cluster = Cluster(configs)
            launches = [partial(self._cluster.launch, index) for index in range(len(configs))]
        for replica, begin in zip(self._replicas, launches, strict=True):
            replica.supervisor = Supervisor(partial(replica.launch, begin), replica, max_step_seconds)
        atexit.register(self.close)

    def check(self) -> None:
        """Raises unless every stage has a worker."""
        with self._lock:
            for stage in range(len(self._copies)):
                if not (self._info and self._router.serves(stage)):
                    raise self._absence(stage)

    @property
    def info(self) -> ModelInfo:
        """It stays known while a worker is replaced."""
        if not self._info:
            raise self._absence(0)
        return self._info

    @property
    def is_busy(self) -> bool:
        return self._router.is_busy

    async def run(
        self,
        request: Request | DuplexRequest,
        abort: asyncio.Future[None] | None = None,
        next_unit: Callable[[], Awaitable[Unit]] | None = None,
        conversation: str | None = None,
        sound: AsyncIterator[Audio] | None = None,
    ) -> AsyncGenerator[Event, None]:
        """The request's events. Closing the generator, or resolving `abort`, cancels the work.

        After each event of a duplex conversation, the model is given `next_unit`. A live transcription is
        given `sound` as it comes.
        """
        loop, request_id, router = asyncio.get_running_loop(), next(self._request_ids), self._router
        inbox: asyncio.Queue[tuple[Emitted | Ended, Placement | None]] = asyncio.Queue()

        def deliver(message: Emitted | Ended) -> None:
            with contextlib.suppress(RuntimeError):  # The reader's event loop has closed.
                loop.call_soon_threadsafe(inbox.put_nowait, (message, SOURCE.get()))

        async def feed(pieces: AsyncIterator[Audio]) -> None:
            async for piece in pieces:
                self._locked(router.pass_on, More(request_id, piece))
            self._locked(router.pass_on, More(request_id, None))

        request = with_configured(request, self.config, self.info)
        if any(getattr(request, name, None) for name in ("voice", "drawing", "speaks")):
            self.check()  # Once the first stage has begun, a refusal can no longer be an HTTP status.
        marks = marks_of(request, conversation) if self._copies[0] > 1 else Marks()
        self._locked(router.open, Submit.of(request_id, request), deliver, marks)
        del request  # Its media may be large, and the worker has them now.
        if abort:
            abort.add_done_callback(lambda _: self._locked(router.pass_on, Cancel(request_id)))
        feeding = sound and asyncio.create_task(feed(sound))
        try:
            while True:
                message, source = await inbox.get()
                if not isinstance(message, Emitted):
                    break
                SOURCE.set(source)
                self._locked(router.note_read, message.request_id)
                yield message.event
                if next_unit:
                    self._locked(router.pass_on, More(request_id, await next_unit()))
            if message.error:
                raise message.error
        finally:
            if feeding:
                feeding.cancel()
            self._locked(router.cancel, request_id)

    async def loads(self) -> list[WorkerReport]:
        answers = []
        with self._lock:
            for replica in self._replicas:
                if replica.line:
                    replica.questions.append(answer := _running(Future()))
                    answers.append(asyncio.wrap_future(answer))
                    replica.line.send(AskLoad())
        if answers:
            await asyncio.wait(answers, timeout=_LOAD_SECONDS)
        return [
            WorkerReport(each.placement, each.load, bool(each.line), each.supervisor.restarts)
            for each in self._replicas
        ]

    def close(self) -> None:
        atexit.unregister(self.close)
        self._locked(self._shut, LoadError("The model has been shut down."))
        for replica in self._replicas:
            replica.supervisor.close()
        if self._cluster:
            self._cluster.close()

    def _locked(self, action: Callable[..., None], *arguments: Any) -> None:
        with self._lock:
            action(*arguments)

    def _absence(self, stage: int) -> Unavailable:
        away = [each for each in self._replicas if not each.line]
        ours = [each for each in away if stage in each.placement.stages]
        return Unavailable((ours or away or self._replicas)[0].absence)

    def _gain(self, replica: _Replica, info: ModelInfo, line: Line) -> None:
        with self._lock:
            if self._is_closed:
                return
            replica.info, replica.line = info, line
            self._router.add(line)
            if all(each.info for each in self._replicas):
                fronts = [each.info for each in self._replicas if each.info and 0 in each.placement.stages]
                self._info = min(fronts, key=lambda each: each.max_model_len)  # Each sizes its own cache.
                if not self.ready.done():
                    self.ready.set_result(self._info)

    def _receive(self, replica: _Replica, messages: list[object]) -> None:
        SOURCE.set(replica.placement)
        with self._lock:
            for message in messages:
                if not replica.line:
                    return
                if isinstance(message, Load):
                    replica.load = message
                    replica.questions.pop(0).set_result(None)
                else:
                    self._router.receive(replica.line, message)

    def _lose(self, replica: _Replica, error: AntiphonError) -> None:
        with self._lock:
            if not self.ready.done():
                self._shut(error)
            elif not self._is_closed:
                if len(self._replicas) > 1:
                    logging.getLogger(__name__).error("The worker for %s was lost.", replica.placement.name)
                absence = f"{error.message} It is being restarted."
                self._router.remove(replica.leave(absence), Unavailable(absence))

    def _shut(self, error: AntiphonError) -> None:
        if not self._is_closed:
            self._is_closed = True
            lines = [line for replica in self._replicas for line in replica.leave(error.message)]
            self._router.remove(lines, Unavailable(error.message))
            if not self.ready.done():
                self.ready.set_exception(error)
