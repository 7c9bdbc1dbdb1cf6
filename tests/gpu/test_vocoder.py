"""Qwen3-Omni's vocoder through graphs. A tape stands in for CUDA's recorder, and torch for the kernels."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("triton", reason="needs Triton")

from antiphon.engine.engine import Engine
from antiphon.engine.scope import Scope
from antiphon.executor.stages import given
from antiphon.kernels.gpu import backend, graphs
from antiphon.kernels.reference import TorchBackend, TorchOps
from antiphon.loader.hub import Source, weight_files
from antiphon.models.qwen3_omni.voice import Voice
from antiphon.nn.checkpoint import Checkpoint, Files
from tests.gpu.tape import Tape

CPU = torch.device("cpu")
LENGTHS = [1, 4, 7, 20, 53, 54, 90]  # Some end inside each size of chunk, and one passes the window.


async def speak(folder, device, after_warm_up=lambda: None):
    """The sound of each length, all spoken at once."""
    engine, config = Engine(1, 1), Source(str(folder)).config
    checkpoint = Checkpoint(Files(weight_files(folder)), device)
    voice = Voice(SimpleNamespace(checkpoint=checkpoint, config=config, engine=engine))
    computing, shape = asyncio.create_task(engine.run()), config.code2wav_config

    async def one(length):
        codes = np.random.default_rng(length).integers(
            shape.codebook_size, size=(length, shape.num_quantizers)
        )
        async with Scope() as scope:
            events = scope.stream(lambda out: voice(scope, 0, given(*codes.tolist()), out))
            return np.concatenate([event.samples async for event in events])

    await voice.warm_up(Scope())
    after_warm_up()
    sounds = await asyncio.gather(*map(one, LENGTHS))
    computing.cancel()
    return sounds


def test_the_warm_up_records_every_graph_and_their_samples_are_the_eager_ones(tiny_qwen3_omni, monkeypatch):
    folder, recorded, replayed = tiny_qwen3_omni, [], []

    class Counting(Tape):
        def record(self, run):
            outputs, replay = super().record(run)
            recorded.append(outputs[0].shape)
            return outputs, lambda: replayed.append(outputs[0].shape) or replay()

    def after_warm_up():
        assert len(set(recorded)) == len(recorded) == 4 * 2
        recorded.clear()

    monkeypatch.setattr(graphs, "Recorder", Counting)
    monkeypatch.setattr(graphs, "_HEIGHTS", [1, 2])
    monkeypatch.setattr("antiphon.models.qwen3_omni.voice.MAX_BATCH", 2)
    monkeypatch.setattr(backend, "GpuOps", lambda device, layout, **_: TorchOps(device, layout))
    sounds = asyncio.run(speak(folder, backend.GpuBackend(CPU, torch.float32, records=True), after_warm_up))
    assert not recorded
    assert {rows for rows, _ in replayed} == {1, 2} and len({samples for _, samples in replayed}) == 4
    for sound, expected in zip(
        sounds, asyncio.run(speak(folder, TorchBackend(CPU, torch.float32))), strict=True
    ):
        np.testing.assert_allclose(sound, expected, rtol=0, atol=1e-4)
