import pytest

from antiphon.generation import speculation
from antiphon.protocol.events import TextDelta
from tests.models.served import Served, chat

ECHOING = "ab cd ab cd ab ce ab cd " * 3


@pytest.fixture(scope="module")
def served(tiny_llama):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speculation, "_NARROWEST", 0)
        with Served(tiny_llama, max_model_len=192) as served:
            yield served


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"temperature": 1, "seed": 3, "logit_bias": {67: 9.0, 68: 8.0}, "max_tokens": 50},
        {"temperature": 1, "seed": 4, "logit_bias": {67: 9.0, 68: 9.0, 69: 9.0}, "presence_penalty": 0.5},
    ],
)
def test_guessing_saves_steps_and_changes_no_bit(served, monkeypatch, sampling):
    model, steps = served.model.llm, []
    step = model.scheduler.step
    monkeypatch.setattr(model.scheduler, "step", lambda *given: steps.append(None) or step(*given))

    def run(salt):
        steps.clear()
        reply = served.one(chat(ECHOING, cache_salt=salt, ignore_eos=True, logprobs=2, **sampling))
        return reply.only(TextDelta), len(steps)

    (guessed, fewer), (cached, _) = run(f"{sampling}"), run(f"{sampling}")
    monkeypatch.setattr(model, "_guesses", False)
    plain, more = run(f"plain {sampling}")
    assert guessed == cached == plain
    assert fewer < more
