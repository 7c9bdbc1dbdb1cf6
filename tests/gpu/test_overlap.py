"""On a device that runs behind, a token is sent between the next step's launch and the wait for it."""

from dataclasses import replace

import pytest
import torch

from antiphon.engine import draws
from antiphon.engine.sampler import Sampler
from antiphon.executor.messages import Emitted
from antiphon.kernels.reference import TorchBackend
from antiphon.loader import hardware
from antiphon.protocol.events import Echo, TextDelta
from antiphon.protocol.requests import CompletionRequest, Grammar
from antiphon.protocol.sampling import SamplingParams
from tests.engine.rig import without_threads
from tests.models.served import FLOAT32, Served, chat


@pytest.fixture(scope="module")
def behind(tiny_llama):
    backend = TorchBackend(torch.device("cpu"), torch.float32)
    backend.runs_behind = True
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "choose_backend", lambda *_: backend)
        served = Served(tiny_llama, **FLOAT32)
    with served:
        yield served


@pytest.fixture
def log(behind, monkeypatch):
    """Launches with their counts of sequences, the sampler's launches, tokens that leave, and waits."""
    entries, decoder = [], behind.model.llm.scheduler.decoder

    def watch(owner, name, describe):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: entries.extend(describe(*given)) or original(*given))

    def sent(messages):
        return [
            "send" for each in messages if isinstance(each, Emitted) and isinstance(each.event, TextDelta)
        ]

    watch(decoder, "forward", lambda x, positions, runs, *_: [len(runs)])
    watch(behind.host, "_send", sent)
    watch(draws, "_launch", lambda asked: [f"draw {len(asked)}"])
    watch(torch.Tensor, "tolist", lambda table: [f"fetch {table.numel()}"])
    watch(torch.Tensor, "numpy", lambda table: ["logits"] * (table.shape[-1] == decoder.vocabulary))
    watch(Sampler, "sample", lambda *_: ["sample on the host"])
    return entries


def test_a_whole_batch_is_launched_then_sent_then_waited_for(behind, log, monkeypatch):
    without_threads(monkeypatch)
    behind.all([chat(f"Hi {index}", max_tokens=20, ignore_eos=True) for index in range(3)])
    start = [at for at, entry in enumerate(log) if entry == 3][4]
    assert log[start : start + 60] == [3, "draw 3", *["send"] * 3, "fetch 3"] * 10
    assert not {"logits", "sample on the host"} & {*log}


def test_grammars_logprobs_and_echoes_are_as_on_the_host(behind, tiny_llama, log):
    sampling = {"temperature": 1, "seed": 1, "max_tokens": 12, "logprobs": 2, "min_tokens": 9, "n": 2}
    requests = [
        replace(chat("Hi", **sampling), grammar=Grammar("regex", "[a-f]{5}", "regex")),
        CompletionRequest(prompt="Hello there", echo=True, sampling=SamplingParams(**sampling)),
    ]
    replies = behind.all(requests)
    assert not {"logits", "sample on the host"} & {*log}
    with Served(tiny_llama, **FLOAT32) as plain:
        expected = plain.all(requests)

    def scores(reply):
        events = sorted(reply.only(Echo | TextDelta), key=lambda event: getattr(event, "choice", -1))
        each = [logprob for event in events for logprob in event.logprobs]
        return [(one.token_id, one.logprob) for logprob in each for one in (logprob, *logprob.alternatives)]

    for ours, theirs in zip(map(scores, replies), map(scores, expected), strict=True):
        assert ours == [(token, pytest.approx(logprob, abs=1e-4)) for token, logprob in theirs] != []


def test_answers_are_the_same_even_if_a_stop_string_wastes_a_step(behind, tiny_llama):
    letters = {"logit_bias": dict.fromkeys(range(67, 73), 50), "temperature": 2, "seed": 1, "max_tokens": 60}
    with Served(tiny_llama, **FLOAT32) as plain:
        requests = [
            chat("Hi", **letters),
            chat("Hi", stop=(plain.one(chat("Hi", **letters)).text[9:13],), **letters),
        ]
        expected = plain.all(requests)
    replies = behind.all(requests)
    assert [each.only(TextDelta) for each in replies] == [each.only(TextDelta) for each in expected]
    assert [each[-1].reason for each in replies] == ["length", "stop"]
