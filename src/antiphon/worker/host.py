"""A worker's side of the conversation: runs each request in its own scope."""

import asyncio
import contextvars
import os
import pickle
import sys
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from antiphon.engine.scope import Scope
from antiphon.engine.stream import Sink, Stream
from antiphon.executor.messages import (
    WINDOW,
    AskLoad,
    Cancel,
    Emitted,
    Ended,
    HaveRead,
    More,
    Played,
    Submit,
    Taken,
)
from antiphon.executor.stages import Calls, Stages
from antiphon.heap import Heap, trim
from antiphon.logs import REQUEST_ID, explained
from antiphon.protocol.caller import Lane
from antiphon.protocol.config import Load, Placement
from antiphon.protocol.duplex import DuplexRequest
from antiphon.protocol.events import Event, Started
from antiphon.protocol.info import Task
from antiphon.protocol.parts import INPUT_RATE
from antiphon.protocol.requests import DrawRequest, GenerationRequest, Request, TranscriptionRequest
from antiphon.protocol.sampling import MAX_CHOICES
from antiphon.tasks import Model, perform, task_of

if TYPE_CHECKING:
    from antiphon.engine.engine import Engine

_BRIEF_TOKENS, _BRIEF_SAMPLES = 32, 30 * INPUT_RATE


def _leave_if_the_gpu_is_broken() -> None:
    """After some errors, every CUDA call in the process fails for good. Only a new worker helps."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except Exception as error:
            explained(error)
            os._exit(1)


def _is_brief(request: Request | DuplexRequest | None) -> bool:
    """Whether all of its answer is no more than another's start."""
    if isinstance(request, TranscriptionRequest):
        return len(request.audio.samples) <= _BRIEF_SAMPLES and not request.is_live
    if isinstance(request, GenerationRequest) and not request.drawing:
        return (
            request.sampling.max_tokens is not None
            and request.sampling.max_tokens * request.sampling.n <= _BRIEF_TOKENS
        )
    return False


def _may_be_small(request: Request | DuplexRequest | None) -> bool:
    """Only the scheduler will know how much of a prompt is in the cache."""
    if isinstance(request, TranscriptionRequest):
        return _is_brief(request)
    return not request or task_of(request) is not Task.DRAW


class _Job:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.window = asyncio.Semaphore(WINDOW)
        self.inbox: asyncio.Queue[Any] = asyncio.Queue()
        self.result: Any = None
        self.task: asyncio.Task[None]

    async def inputs(self) -> AsyncIterator[Any]:
        while (item := await self.inbox.get()) is not None:
            yield item


class Loaded(NamedTuple):
    """What one worker holds."""

    model: Model | None  # Only a worker with the first stage gets requests.
    engine: "Engine"
    stages: Stages = Stages(Placement())


class Host:
    def __init__(self, loaded: Loaded, send: Callable[[list[object]], None]) -> None:
        self._model, self._engine, self._stages = loaded
        self._send = send
        self._jobs: dict[int, _Job] = {}
        self._outbox: list[object] = []
        self._heap = Heap()
        self._calls = Calls(self._post)

    async def warm_up(self) -> None:
        async with Scope("warm-up") as scope:
            for each in filter(None, (self._model, *self._stages.unrehearsed())):
                await each.warm_up(scope)
        for scheduler in self._engine.schedulers:
            scheduler.prefix_queries = scheduler.prefix_hits = 0
        trim()  # Loading a large model leaves a gigabyte of holes.

    def receive(self, message: object) -> None:
        match message:
            case Submit(request_id):
                job = self._jobs[request_id] = _Job(Scope())
                context = contextvars.copy_context()
                context.run(REQUEST_ID.set, message.label)
                job.task = asyncio.create_task(self._run(message, job), context=context)
                self._heap.note(is_busy=True)
                job.task.add_done_callback(partial(self._end, request_id), context=context)
            case More(request_id, item) if request_id in self._jobs:
                self._jobs[request_id].inbox.put_nowait(item)
            case Played(request_id, seconds) if request_id in self._jobs:
                self._jobs[request_id].scope.plays(seconds)
            case Taken() | Ended():
                self._calls.receive(message)
            case HaveRead(request_id, events) if request_id in self._jobs:
                for _ in range(events):
                    self._jobs[request_id].window.release()
            case Cancel(request_id) if request_id in self._jobs:
                self._jobs[request_id].task.cancel()
            case AskLoad():
                self._post(self.load())

    def load(self) -> Load:
        schedulers = self._engine.schedulers
        return Load(
            requests=len(self._jobs),
            waiting=min(len(self._jobs), sum(each.waiting for each in schedulers)),
            open_streams=sum(len(job.scope.stages) for job in self._jobs.values()),
            pages_held=self._engine.blocks.busy,
            pages=self._engine.blocks.size,
            prefix_queries=sum(each.prefix_queries for each in schedulers),
            prefix_hits=sum(each.prefix_hits for each in schedulers),
            preemptions=sum(each.preemptions for each in schedulers),
            waiting_by_stage=tuple(each.waiting for each in schedulers),
        )

    async def _run(self, submission: Submit, job: _Job) -> None:
        request_id, request = submission.request_id, None if submission.stage else submission.request()
        if trace := self._engine.trace:
            kind = type(request).__name__ if request else f"stage {submission.stage}"
            job.task.add_done_callback(lambda _: trace.request(request_id, kind, job.scope.arrival))
        async with job.scope as scope:
            salt = request.cache_salt if isinstance(request, GenerationRequest | DrawRequest) else ""
            scope.cache_salt = f"{submission.tenant}:{salt}"
            scope.lane = Lane.LIVE if isinstance(request, DuplexRequest) else submission.lane
            scope.is_small = scope.lane is not Lane.BULK and _may_be_small(request)
            is_brief = _is_brief(request)
            self._engine.right_of_way.expect([scope])
            if request is None:
                work = partial(self._run_stage, submission, job)
            else:
                assert self._model
                work = partial(perform, self._model, scope, request, job.inputs())
            # Room for a token of every choice, so that they stay in one batch.
            out: Stream[Any] = scope.stream(work, MAX_CHOICES)
            scope.call_elsewhere = partial(self._calls.make, request_id, out)
            async for item in out:
                if isinstance(item, More):
                    self._post(item)
                else:
                    scope.is_starting &= is_brief or isinstance(item, Started)
                    await job.window.acquire()
                    self._post(Emitted(request_id, item))

    async def _run_stage(self, submission: Submit, job: _Job, out: Sink[Event]) -> None:
        from antiphon.executor.payloads import unpack_input  # Imports torch.

        stage, scope = self._stages.own[submission.stage], job.scope
        opening, scope.cache_salt, is_heard, scope.is_small = pickle.loads(submission.pickled)
        if is_heard:
            scope.plays(0)

        async def inputs() -> AsyncIterator[Any]:
            taken = 0
            async for payload in job.inputs():
                if (taken := taken + 1) % (WINDOW // 2) == 0:
                    self._post(Taken(submission.request_id, taken))
                yield unpack_input(payload, stage, scope)

        job.result = await stage(scope, opening, inputs(), out)

    def _end(self, request_id: int, task: asyncio.Task[None]) -> None:
        job = self._jobs.pop(request_id)
        if job.scope.lane is not Lane.LIVE:  # There, an answer follows a transcript.
            self._engine.right_of_way.forget(job.scope)
        error: BaseException | None = None if task.cancelled() else task.exception()
        if task.cancelled() and not task.cancelling():  # By a fault in a stage, and not by its client
            error = asyncio.CancelledError()
        told = explained(error) if error else None
        if told and told is not error:
            _leave_if_the_gpu_is_broken()
        self._heap.note(is_busy=bool(self._jobs))
        self._post(Ended(request_id, told, job.result))

    def _post(self, message: object) -> None:
        """A step's events leave in one write, so the API process wakes once for them."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(message)

    def _flush(self) -> None:
        messages, self._outbox = self._outbox, []
        self._send(messages)
