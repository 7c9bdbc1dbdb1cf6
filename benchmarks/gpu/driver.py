"""A model in this process, with no server around it."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from antiphon.engine.scope import Scope
from antiphon.executor.stages import given
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.duplex import DuplexRequest, Reaction, Unit
from antiphon.protocol.events import AudioDelta, Drawn, Started, TextDelta
from antiphon.protocol.parts import Pixels, Samples
from antiphon.protocol.requests import ChatRequest, CompletionRequest
from antiphon.tasks import Converse, Model, perform
from antiphon.worker.loading import load_model


@dataclass
class Reply:
    prompt: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    sounds: list[Samples] = field(default_factory=list)
    arrivals: list[float] = field(default_factory=list)  # Of each sound, in seconds from the request
    pictures: list[Pixels] = field(default_factory=list)

    @property
    def samples(self) -> Samples:
        return np.concatenate([np.zeros(0, np.float32), *self.sounds])


@asynccontextmanager
async def running(config: EngineConfig) -> AsyncIterator[Model]:
    model, engine, _ = load_model(config)
    computing = asyncio.create_task(engine.run())
    async with Scope("warm-up") as scope:
        await model.warm_up(scope)
    yield model
    computing.cancel()


async def ask(model: Model, request: ChatRequest | CompletionRequest) -> Reply:
    reply, start = Reply(), time.perf_counter()
    async with Scope(request.cache_salt) as scope:
        async for event in scope.stream(partial(perform, model, scope, request, given())):
            match event:
                case Started():
                    reply.prompt += event.prompt_token_ids
                case TextDelta():
                    reply.tokens.append(event.token_id)
                    reply.logprobs += [each.logprob for each in event.logprobs]
                case Drawn():
                    reply.pictures.append(event.pixels)
                case AudioDelta():
                    reply.sounds.append(event.samples)
                    reply.arrivals.append(time.perf_counter() - start)
    return reply


async def converse(
    model: Model, request: DuplexRequest, units: Iterable[Unit]
) -> AsyncIterator[tuple[Reaction, float, float]]:
    """Each unit's reaction, the seconds until it came, and the seconds until the model took the next."""
    assert isinstance(model, Converse)
    results: asyncio.Queue[tuple[Reaction, float, float] | None] = asyncio.Queue()
    reactions: list[tuple[Reaction, float]] = []

    class Listener:
        async def send(self, event: object) -> None:
            if isinstance(event, Reaction):
                reactions.append((event, time.perf_counter()))

    async def feed() -> AsyncIterator[Unit]:
        for unit in units:
            start = time.perf_counter()
            yield unit
            reaction, came = reactions.pop()
            results.put_nowait((reaction, came - start, time.perf_counter() - start))

    async with Scope() as scope:
        talking = asyncio.create_task(model.converse(scope, request, feed(), Listener()))
        talking.add_done_callback(lambda _: results.put_nowait(None))
        while result := await results.get():
            yield result
        await talking
