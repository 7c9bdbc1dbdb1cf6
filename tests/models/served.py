"""A model and its host in this process, so that tests can look inside."""

import asyncio
import itertools
from collections import defaultdict

import numpy as np
import torch

from antiphon.executor.messages import Cancel, Emitted, HaveRead, Submit
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.events import AudioDelta, Segment, TextDelta
from antiphon.protocol.parts import Message
from antiphon.protocol.requests import ChatRequest
from antiphon.protocol.sampling import SamplingParams
from antiphon.worker.host import Host
from antiphon.worker.loading import load_model

FLOAT32 = {"dtype": "float32", "quantization": "none", "device": "cpu"}


class Reply(list):
    def only(self, kind):
        return [event for event in self if isinstance(event, kind)]

    @property
    def prompt(self):
        return list(self[0].prompt_token_ids)

    @property
    def tokens(self):
        return [delta.token_id for delta in self.only(TextDelta)]

    @property
    def text(self):
        return "".join(event.text for event in self.only(TextDelta | Segment))

    @property
    def samples(self):
        return np.concatenate([np.zeros(0, np.float32), *(delta.samples for delta in self.only(AudioDelta))])


def chat(*parts, voice=None, cache_salt="", **sampling):
    params = SamplingParams(**{"temperature": 0} | sampling)
    return ChatRequest(
        messages=(Message("user", parts),), sampling=params, voice=voice, cache_salt=cache_salt
    )


class Served:
    def __init__(self, model=None, **flags):
        threads = torch.get_num_threads()
        loaded = load_model(EngineConfig(model and str(model), **{"device": "cpu"} | flags))
        self.model, self.engine, self.stages = loaded
        torch.set_num_threads(threads)  # The oracles want them back.
        self.host = Host(loaded, self._receive)
        self._inboxes, self._ids = defaultdict(asyncio.Queue), itertools.count()
        self._runner = asyncio.Runner()
        self._computing = self._runner.get_loop().create_task(self.engine.run())
        self._runner.run(asyncio.sleep(0))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._runner.close()

    def _receive(self, messages):
        for message in messages:
            self._inboxes[message.request_id].put_nowait(message)

    async def _reply(self, request, hang_up_after):
        request_id, reply = next(self._ids), Reply()
        self.host.receive(Submit.of(request_id, request))
        while isinstance(message := await self._inboxes[request_id].get(), Emitted):
            reply.append(message.event)
            is_enough = hang_up_after and isinstance(message.event, hang_up_after)
            self.host.receive(Cancel(request_id) if is_enough else HaveRead(request_id, 1))
        return message.error or reply

    def all(self, requests, hang_up_after=None):
        """Each request's reply or error. Afterwards nothing may be left open."""

        async def together():
            async with asyncio.timeout(600):
                return await asyncio.gather(*(self._reply(request, hang_up_after) for request in requests))

        replies, load = self._runner.run(together()), self.host.load()
        assert (load.requests, load.waiting, load.open_streams, load.pages_held) == (0, 0, 0, 0)
        assert asyncio.all_tasks(self._runner.get_loop()) == {self._computing}
        return replies

    def one(self, request):
        [reply] = self.all([request])
        if isinstance(reply, Exception):
            raise reply
        return reply
