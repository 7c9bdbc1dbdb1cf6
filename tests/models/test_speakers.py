"""Token2wav's streams stay within their budget of memory."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch

from antiphon.engine.scope import Scope
from antiphon.models.minicpm_o import speakers
from antiphon.models.minicpm_o.token2wav import Playout
from antiphon.protocol.events import AudioDelta
from antiphon.protocol.sampling import SamplingParams
from tests.models.served import FLOAT32, Served, chat

SECOND = [1] * 25


@pytest.fixture(scope="module")
def served(tiny_minicpm_o):
    with Served(tiny_minicpm_o, **FLOAT32) as served:
        yield served


@pytest.fixture
def token2wav(served):
    token2wav = served.model.talking.playing.token2wav
    yield token2wav
    assert not token2wav.speakers.idle_since


def allow(token2wav, monkeypatch, count, stalled_seconds):
    voice = token2wav.voices.default
    monkeypatch.setattr(token2wav.speakers, "budget", token2wav._held_bytes([voice] * count, {voice}))
    monkeypatch.setattr(speakers, "STALLED_SECONDS", stalled_seconds)
    return voice


def test_further_speakers_wait_and_sound_the_same(served, token2wav, monkeypatch):
    later = (SamplingParams(temperature=0, min_tokens=30, max_tokens=30),)
    request = chat("Hi", voice="default", max_tokens=2, logit_bias={64: 100})
    request, counts = replace(request, is_streamed=True, later_stages=later), []
    alone, advance = served.one(request), token2wav.advance
    allow(token2wav, monkeypatch, 2, stalled_seconds=1e6)
    monkeypatch.setattr(
        token2wav,
        "advance",
        lambda *call: counts.append(len(token2wav.speakers.idle_since)) or advance(*call),
    )
    for reply in served.all([request] * 4):
        np.testing.assert_array_equal(reply.samples, alone.samples)
    assert max(counts) == 2
    assert all(reply.only(AudioDelta) for reply in served.all([request] * 3, hang_up_after=AudioDelta))


def test_a_speaker_who_hangs_up_while_waiting_keeps_nobody_out(served, token2wav, monkeypatch):
    voice = allow(token2wav, monkeypatch, 1, stalled_seconds=1e6)

    async def scenario():
        first, gone, last = (Playout(token2wav, Scope(), voice) for _ in range(3))
        await first.add(SECOND)
        waiting = [asyncio.create_task(each.add(SECOND, is_last=True)) for each in (gone, last)]
        await first.add(SECOND)
        assert list(token2wav.speakers.idle_since) == [first]
        waiting[0].cancel()
        first.close()
        return await waiting[1]

    assert len(served._runner.run(scenario())) > 24_000


def test_a_stalled_speaker_gives_way_and_then_goes_on(served, token2wav, monkeypatch):
    voice = allow(token2wav, monkeypatch, 1, stalled_seconds=0)
    other = replace(voice, primed={})

    async def scenario():
        whole = await Playout(token2wav, Scope(), voice).add(SECOND * 2, is_last=True)
        stalled = Playout(token2wav, Scope(), voice)
        start = await stalled.add(SECOND)
        await Playout(token2wav, Scope(), other).add(SECOND, is_last=True)
        assert not voice.primed and set(stalled._memory) == {"mel", "source", "sound"}
        return whole, np.concatenate([start, await stalled.add(SECOND, is_last=True)])

    whole, resumed = served._runner.run(scenario())
    assert len(resumed) == len(whole) and np.array_equal(resumed[:24_000], whole[:24_000])


def test_a_stream_holds_no_more_than_is_counted(served, token2wav):
    voice = token2wav.voices.default

    async def scenario():
        playout, storages = Playout(token2wav, Scope(), voice), {}
        await playout.add(SECOND * 5)
        for memory in voice.primed, playout._memory:
            for parts in (value for key, value in memory.items() if isinstance(value, list)):
                storages |= {
                    each.data_ptr(): each.nbytes() for each in map(torch.Tensor.untyped_storage, parts)
                }
        playout.close()
        return sum(storages.values())

    counted = token2wav._held_bytes([voice], {voice})
    assert counted / 4 < served._runner.run(scenario()) <= counted
