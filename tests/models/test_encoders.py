"""Encoders run in steps of bounded size, which change nothing in their results."""

import math
from collections import defaultdict
from itertools import zip_longest

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from antiphon.engine.engine import Engine
from antiphon.kernels.cpu.backend import CpuBackend
from antiphon.kernels.reference import TorchBackend
from antiphon.kernels.weights import Norm
from antiphon.media.audio import decode_audio
from antiphon.nn import work
from antiphon.nn.encoder import Encoder
from antiphon.nn.layer import Attention, GeluMlp, Heads, Layer
from antiphon.protocol.events import TextDelta
from antiphon.protocol.parts import Audio, Picture, Video
from antiphon.protocol.requests import TranscriptionRequest
from tests.models.served import FLOAT32, Served, chat

WIDTH, SIZE = 36, 18


def random_encoder(backend, generator):
    def randn(*shape):
        return torch.randn(shape, generator=generator)

    def linear(outputs, inputs):
        return backend.linear(randn(outputs, inputs) / inputs**0.5, randn(outputs))

    def layer():
        attention = Attention(norm, linear(3 * WIDTH, WIDTH), linear(WIDTH, WIDTH), rotary=True)
        return Layer(Heads(2, 2, SIZE), attention, norm, GeluMlp(linear(50, WIDTH), linear(WIDTH, 50), True))

    norm = Norm(randn(WIDTH), randn(WIDTH), 1e-6)
    return Encoder([layer(), layer()], norm, backend, 640, taps=[1]), randn


@pytest.mark.parametrize("step", [1, 300_000, 3_000_000])
@pytest.mark.parametrize("has_kernels", [False, True])
def test_two_batches_that_take_turns_in_pieces_equal_each_whole(monkeypatch, has_kernels, step):
    backend = CpuBackend(2) if has_kernels else TorchBackend(torch.device("cpu"), torch.float32)
    encoder, randn = random_encoder(backend, torch.Generator().manual_seed(0))
    batches = [(randn(sum(each), WIDTH), each, randn(sum(each), SIZE)) for each in ([530], [3, 70, 16])]
    expected = [work.finish(encoder(*batch)) for batch in batches]
    monkeypatch.setattr(work, "CPU_STEP", step)
    results = [None, None]

    def encode(index):
        results[index] = yield from encoder(*batches[index])

    assert len([*zip_longest(encode(0), encode(1))]) > 10
    torch.testing.assert_close(results, expected, rtol=0, atol=0 if has_kernels else 1e-4)


@pytest.fixture
def steps(monkeypatch):
    """The multiply-adds that torch counts in each step, by the name of its queue."""
    counts, take_turn = defaultdict(list), Engine._take_turn
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    formulas = {attention: lambda *shapes, **_: sdpa_flop_count(*shapes[:3])}

    def counting(engine, queue):
        if "encoder" not in engine._queues[queue] or queue in engine.schedulers:
            return take_turn(engine, queue)
        with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
            has_run = take_turn(engine, queue)
        counts[engine._queues[queue]].append(counter.get_total_flops() // 2)
        return has_run

    monkeypatch.setattr(Engine, "_take_turn", counting)
    return counts


def pixels(*shape):
    return np.random.default_rng(0).integers(0, 256, (*shape, 3), dtype=np.uint8)


def assert_bounded_and_unchanged(served, parts, steps, monkeypatch, step):
    def first_logprob(salt):
        reply = served.one(chat(*parts, "Hi", max_tokens=1, logprobs=0, cache_salt=salt))
        return reply.only(TextDelta)[0].logprobs[0].logprob

    expected = first_logprob("whole")
    whole = {name: sum(counts) for name, counts in steps.items()}
    assert whole and all(max(counts) > 2 * step for counts in steps.values())
    steps.clear()
    monkeypatch.setattr(work, "CPU_STEP", step)
    assert math.isclose(first_logprob("cut"), expected, abs_tol=1e-4)
    assert {name: sum(counts) for name, counts in steps.items()} == whole  # Nothing is computed twice.
    assert max(map(max, steps.values())) <= 1.05 * step


SOUND = Audio(np.random.default_rng(0).normal(0, 0.1, 400_000).astype(np.float32))


@pytest.mark.parametrize(
    ("family", "parts", "step"),
    [
        ("qwen3-omni", (Picture(pixels(300, 420)), Video((pixels(40, 60),) * 3, 1.5, None)), 20_000_000),
        ("qwen3-omni", (SOUND,), 2_000_000),
        ("minicpm-o", (Picture(pixels(300, 420)),), 1_000_000),
        ("minicpm-o", (SOUND,), 2_000_000),
        ("bagel", (Picture(pixels(300, 420)),), 1_000_000),
    ],
)
def test_no_step_of_a_models_encoders_passes_the_limit(built, steps, monkeypatch, family, parts, step):
    with Served(built(family), **FLOAT32) as served:
        assert_bounded_and_unchanged(served, parts, steps, monkeypatch, step)


def test_no_step_of_whispers_encoder_passes_the_limit(shared, published, steps):
    speech = decode_audio((shared / "media/jfk.flac").read_bytes(), 60)
    with Served(published("openai/whisper-base"), **FLOAT32) as served:
        assert "ask not what your country" in served.one(TranscriptionRequest(audio=speech)).text
    assert max(steps["audio encoder"]) <= work.CPU_STEP < sum(steps["audio encoder"]) / 4
