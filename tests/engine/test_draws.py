"""The sampler's batches on a device, against its rows on the host."""

import asyncio

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from antiphon.engine import draws
from antiphon.engine.draws import TokenDraw
from antiphon.engine.sampler import Sampler
from antiphon.protocol.sampling import SamplingParams

VOCABULARY = 300
EVEN = np.arange(VOCABULARY) % 2 == 0
# Settings, a grammar's mask, and how many alternatives are wanted
CASES = [
    ({"temperature": 0}, None, None),
    ({"temperature": 0, "repetition_penalty": 1.5, "logit_bias": {7: 3}}, EVEN, 0),
    ({}, None, 3),
    ({"top_k": 5, "top_p": 0.8, "logit_bias": {0: 9}, "min_tokens": 10}, None, None),
    ({"temperature": 0.3, "frequency_penalty": 0.5, "presence_penalty": -0.2}, ~EVEN, 20),
    ({"temperature": 2, "min_p": 0.3, "repetition_penalty": 0.7}, None, 1),
]
LOGITS = np.random.default_rng(0).normal(0, 2, (20, VOCABULARY)).astype(np.float32)


def on_device(logits):
    return torch.from_numpy(logits)[None]


def choices(cases, place, steps=LOGITS):
    async def write(settings, mask, alternatives):
        sampler = Sampler(SamplingParams(seed=2**40, **settings), [1, 2, 3], [0])
        return [await TokenDraw(sampler, place(logits), mask, alternatives).choice() for logits in steps]

    async def together():
        return await asyncio.gather(*(write(*case) for case in cases), return_exceptions=True)

    return asyncio.run(together())


def assert_same(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        assert (one.token, one.logprob) == (other.token, pytest.approx(other.logprob, abs=1e-5))
        assert [token for token, _ in one.alternatives] == [token for token, _ in other.alternatives]
        assert dict(one.alternatives) == pytest.approx(dict(other.alternatives), abs=1e-5)


def test_a_seed_means_the_same_on_the_host_alone_and_in_any_batch():
    before, expected = LOGITS.copy(), choices(CASES, np.asarray)
    alone = [choices([case], on_device)[0] for case in CASES]
    for batched in (alone, choices(CASES, on_device), choices(CASES * 6, on_device)[-len(CASES) :]):
        for ours, theirs in zip(batched, expected, strict=True):
            assert_same(ours, theirs)
    assert np.array_equal(before, LOGITS) and not draws._asked


def test_a_given_token_is_only_scored():
    async def scored(place):
        asked = [TokenDraw(None, place(logits), None, 2, token) for token, logits in enumerate(LOGITS)]
        return [await draw.choice() for draw in asked]

    ours = asyncio.run(scored(on_device))
    assert_same(ours, asyncio.run(scored(np.asarray)))
    assert [each.logprob for each in ours] == pytest.approx(
        torch.tensor(LOGITS).log_softmax(1).diag().tolist()
    )


def test_a_draw_that_fails_spares_its_batch():
    failure, spared = choices([({}, EVEN[:5], None), CASES[2]], on_device)
    assert isinstance(failure, RuntimeError)
    assert_same(spared, choices(CASES[2:3], np.asarray)[0])


def test_a_step_waits_once_for_a_few_numbers_and_launches_as_much_for_any_batch(monkeypatch):
    """The meta device refuses any other look at a value."""
    fetched, launches = [], []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            launches[-1] += 1
            return operation(*args, **kwargs or {})

    def fetch(table):
        fetched.append(tuple(table.shape))
        return np.zeros(table.shape).tolist()

    monkeypatch.setattr(torch.Tensor, "tolist", fetch)
    logits = torch.empty(1, VOCABULARY, device="meta")
    for copies in (1, 5):
        launches.append(0)
        with Counting():
            assert not any(
                isinstance(each, Exception) for each in choices(CASES * copies, lambda _: logits, LOGITS[:2])
            )
    assert fetched == [(6, 42)] * 2 + [(30, 42)] * 2 and launches[0] == launches[1]
