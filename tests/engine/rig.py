"""A tiny int8 decoder on a running engine."""

import asyncio
from functools import cache

import torch

from antiphon.engine.engine import Engine
from antiphon.engine.kv import Kv
from antiphon.engine.owner import Owner
from antiphon.kernels.cpu.backend import CpuBackend
from antiphon.loader.hub import Source, weight_files
from antiphon.nn.checkpoint import Checkpoint, Files
from antiphon.nn.decoder import Decoder
from antiphon.nn.llama import load_decoder


@cache
def weights_of(folder, backend):
    config = Source(str(folder)).config
    return load_decoder(Checkpoint(Files(weight_files(folder)), backend), "model", config, 512)


@cache
def int8():
    return CpuBackend(2)


def without_threads(monkeypatch):
    """So that the step in which a request joins does not depend on a race."""

    async def inline(function, *arguments):
        return function(*arguments)

    monkeypatch.setattr(asyncio, "to_thread", inline)


class Rig:
    def __init__(self, folder, pages=64, max_sequences=8, chunk_rows=128, backend=None):
        backend = backend or int8()
        self.decoder = Decoder(weights_of(folder, backend), backend, pages)
        self.engine = Engine(max_sequences, chunk_rows)
        self.scheduler = self.engine.add_decoder(self.decoder)
        self.engine.allocate()
        self.decoder.store.keys.fill_(torch.nan)
        self.decoder.store.values.fill_(torch.nan)
        self.batches = []  # The rows of each sequence, step by step
        forward = self.decoder.forward

        def watched(x, positions, runs, *ranges):
            self.batches.append([run.rows for run in runs])
            return forward(x, positions, runs, *ranges)

        self.decoder.forward = watched

    def kv(self, owner=None):
        return Kv(self.scheduler, owner or Owner())

    def run(self, scenario):
        async def main():
            computing = asyncio.create_task(self.engine.run())
            async with asyncio.timeout(60):  # A hang fails the test, not the run.
                result = await scenario
            assert not computing.done()
            return result

        return asyncio.run(main())

    def assert_idle(self):
        pool = self.scheduler.pool
        assert not self.scheduler.sequences
        assert pool.holders == [0] * pool.size
        assert sorted(pool.take() for _ in range(pool.available)) == list(range(pool.size))


def logits_alone(folder, *prompts, backend=None):
    """What each list of spans gives in one step, with no batch, no cache and no shortage."""
    rig = Rig(folder, chunk_rows=512, backend=backend)

    async def each():
        results = []
        for index, spans in enumerate(prompts):
            with rig.kv(Owner(cache_salt=str(index))) as kv:
                results.append((await kv.feed(*spans)).logits[0])
        return results

    return rig.run(each())
