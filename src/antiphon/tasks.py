"""The tasks that a model may do, one method each, and how a request finds its own."""

from collections.abc import AsyncIterator, Callable
from typing import Any, Protocol, TypeGuard, TypeVar, cast, runtime_checkable

from antiphon.engine.scope import Scope
from antiphon.engine.stream import Sink
from antiphon.protocol.duplex import DuplexRequest, Unit
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.events import Event, Finished, Segment, Started
from antiphon.protocol.info import ModelInfo, Task
from antiphon.protocol.parts import Audio, Picture
from antiphon.protocol.requests import (
    ChatRequest,
    CompletionRequest,
    DrawRequest,
    Request,
    SpeechRequest,
    TranscriptionRequest,
)
from antiphon.text.speakable import Clauses

_Task = TypeVar("_Task")


@runtime_checkable
class WarmsUp(Protocol):
    async def warm_up(self, scope: Scope) -> None:
        """Does once, before any request, what would make the first one slow."""


class Model(WarmsUp, Protocol):
    """What is served. It also derives from each task, but for Generate, that it has a method for."""

    info: ModelInfo


class Generate(Model, Protocol):
    async def run(self, scope: Scope, request: Request, out: Sink[Event]) -> None:
        """Sends `Started`, then text, sound or pictures, then `Finished` for each choice.

        It is also given the requests of any task for which the model has no other method.
        """


class Transcribe(Protocol):
    def transcribe(self, scope: Scope, request: TranscriptionRequest) -> AsyncIterator[Segment]:
        """Refuses a bad request when called, before it is iterated."""


@runtime_checkable
class TranscribeLive(Transcribe, Protocol):
    def transcribe_live(
        self, scope: Scope, request: TranscriptionRequest, sound: AsyncIterator[Audio]
    ) -> AsyncIterator[Segment]:
        """Yields words as soon as they are certain. None is ever taken back."""


class Speak(Protocol):
    async def speak(
        self, scope: Scope, request: SpeechRequest, clauses: AsyncIterator[str], out: Sink[Event]
    ) -> None:
        """Sends an `AudioDelta` or more for each clause. It refuses a bad request before it reads any."""


class Draw(Protocol):
    async def draw(self, scope: Scope, request: DrawRequest, out: Sink[Event]) -> None:
        """Sends `Started`; then, for each of `n` pictures, any `Progress`, `Drawn` and `Finished`."""


@runtime_checkable
class Converse(Protocol):
    async def converse(
        self, scope: Scope, request: DuplexRequest, units: AsyncIterator[Unit], out: Sink[Event]
    ) -> None:
        """Sends `Started`, and then a `Reaction` to each unit."""


def task_of(request: Request | DuplexRequest) -> Task:
    match request:
        case TranscriptionRequest():
            return Task.TRANSCRIBE
        case SpeechRequest():
            return Task.SPEAK
        case DuplexRequest():
            return Task.CONVERSE
    return Task.DRAW if request.drawing else Task.GENERATE


async def _transcribe(
    model: Transcribe,
    scope: Scope,
    request: TranscriptionRequest,
    rest: AsyncIterator[Audio],
    out: Sink[Event],
) -> None:
    async def sound() -> AsyncIterator[Audio]:
        yield request.audio
        async for piece in rest:
            yield piece

    if request.is_live:
        assert isinstance(model, TranscribeLive)
        segments = model.transcribe_live(scope, request, sound())
    else:
        segments = model.transcribe(scope, request)
    await out.send(Started())
    async for segment in segments:
        if request.words and segment.text.strip() and not segment.words:
            raise InvalidRequest("This model does not time single words.", "timestamp_granularities")
        await out.send(segment)


async def _speak(model: Speak, scope: Scope, request: SpeechRequest, out: Sink[Event]) -> None:
    async def clauses() -> AsyncIterator[str]:
        await out.send(Started())
        cutter = Clauses()
        # Frameworks send pieces such as "..." on their own, and wait for some sound.
        for clause in cutter.push(request.text) + cutter.flush() or [""]:
            yield clause

    scope.plays(0)
    await model.speak(scope, request, clauses(), out)
    await out.send(Finished(0, "stop"))


def _to_draw(request: ChatRequest | CompletionRequest) -> DrawRequest:
    """For a model that draws and cannot chat: all that the user wrote is the prompt."""
    if isinstance(request, ChatRequest):
        parts = [part for message in request.messages if message.role == "user" for part in message.parts]
    elif isinstance(request.prompt, str):
        parts = [*request.media, request.prompt]
    else:
        raise InvalidRequest("The prompt for a picture must be text, not token ids.", "prompt")
    assert request.drawing
    return DrawRequest(
        prompt=" ".join(part for part in parts if isinstance(part, str)),
        pictures=tuple(part for part in parts if isinstance(part, Picture)),
        drawing=request.drawing,
        sampling=request.sampling,
        options=request.options,
        cache_salt=request.cache_salt,
    )


def _derives(model: Model, task: Callable[..., _Task]) -> TypeGuard[_Task]:
    """A method's name is not enough, since a model may have a helper of that name."""
    return task in type(model).__mro__


async def perform(
    model: Model, scope: Scope, request: Request | DuplexRequest, inputs: AsyncIterator[Any], out: Sink[Event]
) -> None:
    """`inputs` are what follows a request: a conversation's units, or a live transcription's sound."""
    model.info.require(task_of(request))
    match request:
        case TranscriptionRequest() if _derives(model, Transcribe):
            await _transcribe(model, scope, request, inputs, out)
        case SpeechRequest() if _derives(model, Speak):
            await _speak(model, scope, request, out)
        case DrawRequest() if _derives(model, Draw):
            await model.draw(scope, request, out)
        case ChatRequest() | CompletionRequest() if not model.info.does(Task.GENERATE):
            await perform(model, scope, _to_draw(request), inputs, out)
        case DuplexRequest():
            assert isinstance(model, Converse)
            await model.converse(scope, request, inputs, out)
        case _:
            await cast(Generate, model).run(scope, request, out)
