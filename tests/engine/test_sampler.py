import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from antiphon.engine.sampler import Sampler, choose_on_device, choose_on_host, likeliest
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.sampling import SamplingParams

LOGITS = np.random.default_rng(0).normal(0, 1.5, 23).astype(np.float32)


def draw(count, logits=LOGITS, prompt=(), end_tokens=(), choice=0, **params):
    sampler = Sampler(SamplingParams(**params), prompt, end_tokens, choice)
    return [sampler.sample(np.array(logits, dtype=np.float32)) for _ in range(count)]


@pytest.mark.parametrize(
    ("params", "warpers"),
    [
        ({}, []),
        ({"temperature": 0.5, "top_k": -1}, [TemperatureLogitsWarper(0.5)]),
        ({"top_k": 4}, [TopKLogitsWarper(4)]),
        ({"top_p": 0.6}, [TopPLogitsWarper(0.6)]),
        ({"top_p": 0.0}, [TopKLogitsWarper(1)]),
        ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        (
            {"temperature": 2, "top_k": 9, "top_p": 0.7},
            [TemperatureLogitsWarper(2.0), TopKLogitsWarper(9), TopPLogitsWarper(0.7)],
        ),
    ],
)
def test_draws_follow_the_distribution_that_transformers_gives(params, warpers):
    scores = torch.tensor(LOGITS)[None]
    for warper in warpers:
        scores = warper(None, scores)
    expected, count = scores.softmax(-1)[0].numpy(), 4000
    shares = np.bincount(draw(count, seed=1, **params), minlength=len(LOGITS)) / count
    assert (np.abs(shares - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / count)).all()


def test_randomness_comes_from_the_seed_and_the_choice():
    assert draw(30, seed=-7) == draw(30, seed=-7)
    others = [draw(30, seed=7), draw(30, seed=-7, choice=1), draw(30), draw(30), draw(30, seed=-7)]
    assert len(set(map(tuple, others))) == 5


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, [0, 0, 0, 0, 0]),
        ({"presence_penalty": 1.5, "prompt": [0]}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.6}, [0, 0, 1, 0, 1]),
        ({"repetition_penalty": 2.5, "prompt": [0]}, [1, 0, 0, 0, 0]),
        ({"logit_bias": {2: 5}}, [2, 2, 2, 2, 2]),
        ({"min_tokens": 2, "end_tokens": [0]}, [1, 1, 0, 0, 0]),
    ],
)
def test_penalties_bias_and_min_tokens(params, expected):
    assert draw(5, [3, 2, -1], temperature=0, **params) == expected


def test_the_repetition_penalty_lowers_negative_logits_too():
    assert draw(2, [-1, -1.5], temperature=0, repetition_penalty=2) == [0, 1]


def test_alternatives_come_likeliest_first():
    assert likeliest(LOGITS, 3) == np.argsort(-LOGITS)[:3].tolist()
    assert likeliest(LOGITS, 0) == []


@pytest.mark.parametrize(
    "bad", [{"temperature": float("nan")}, {"top_p": 1.1}, {"n": 0}, {"logit_bias": {1: 101}}]
)
def test_a_value_out_of_range_is_named(bad):
    with pytest.raises(InvalidRequest) as refusal:
        SamplingParams(**bad)
    assert [refusal.value.param] == list(bad)


@pytest.mark.parametrize("vocabulary", [1, 23, 2048])
def test_the_device_makes_the_choices_of_the_host(vocabulary):
    settings = [
        {},
        {"temperature": 0, "repetition_penalty": 1.5},
        {"temperature": 0.9, "top_k": 50, "repetition_penalty": 1.05, "min_tokens": 20 * (vocabulary > 1)},
        {"top_k": 5, "top_p": 0.8, "logit_bias": {0: 2}},
        {"top_p": 0, "frequency_penalty": 0.5, "presence_penalty": -0.2},
        {"temperature": 2, "min_p": 0.3, "top_k": -1},
        {"temperature": 0.7, "top_p": 0.95},
        {"top_p": 0.9, "top_k": 1500, "min_p": 0.001},
    ]
    samplers = [Sampler(SamplingParams(seed=5, **each), [0], [vocabulary - 1]) for each in settings]
    for logits in np.random.default_rng(0).normal(0, 2, (60, len(settings), vocabulary)).astype(np.float32):
        plans = np.concatenate([sampler.plan(vocabulary) for sampler in samplers])
        adjustments = np.stack([sampler.adjustments(vocabulary) for sampler in samplers])
        expected = list(map(Sampler.sample, samplers, logits))
        for choose in (choose_on_device, choose_on_host):
            assert choose(*map(torch.from_numpy, (logits, plans, adjustments))).tolist() == expected


def test_the_device_chooses_a_real_token_even_from_nan():
    plan = torch.from_numpy(Sampler(SamplingParams(top_k=3, top_p=0.5)).plan(23, draws=2))
    chosen = choose_on_device(torch.tensor([[torch.nan], [-torch.inf]]).expand(2, 23), plan)
    assert ((chosen >= 0) & (chosen < 23)).all()
