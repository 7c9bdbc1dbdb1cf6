"""Stages on workers of their own: the same answers, and the same streams."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

from antiphon import Omni
from antiphon.engine.scope import Scope
from antiphon.executor.messages import More, Submit
from antiphon.executor.placement import placed
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.duplex import Reaction
from antiphon.protocol.errors import InvalidRequest, LoadError, Unavailable
from antiphon.protocol.events import AudioDelta, Drawn, Finished, Progress, Started, TextDelta
from antiphon.protocol.requests import SpeechRequest
from antiphon.protocol.sampling import SamplingParams
from antiphon.worker.loading import load_model
from benchmarks.gpu import goldens
from benchmarks.inputs import bagel_cases, minicpm_cases
from tests.models.served import FLOAT32, Reply, Served, chat
from tests.models.spread import Spread
from tests.models.test_qwen3_omni import ONE_WORD, STORY, spoken

APART = {"devices": {0: (0,), 1: (1,), 2: (2,)}}


@pytest.fixture(scope="module")
def qwen(shared):
    return shared / "models/qwen3-omni"


@pytest.fixture(scope="module")
def waveforms(qwen):
    return load_file(qwen / "golden/tensors.safetensors")


@pytest.fixture(scope="module")
def doubled(golden_or_built):
    """Two replicas of each stage: thinkers, then talkers, then vocoders."""
    with Spread(golden_or_built("qwen3-omni"), num_replicas={0: 2, 1: 2, 2: 2}, **FLOAT32) as spread:
        yield spread


async def at_rest(spread):
    idle_turns = 0
    while idle_turns < 100:
        await asyncio.sleep(0)
        is_busy = any(queue.pending() for engine in spread.engines for queue in engine._queues)
        idle_turns = 0 if is_busy else idle_turns + 1


def check_qwen3_omni(spread, qwen, waveforms):
    cases = goldens.cases_of(qwen)
    replies = spread.all(goldens.requests_of(qwen))
    for case, reply in zip(cases, replies, strict=True):
        assert not goldens.fault(case, waveforms[f"{case['name']}.waveform"], reply), case["name"]
        assert isinstance(reply[0], Started) and isinstance(reply[-1], Finished)


def test_qwen3_omnis_goldens_hold(qwen, waveforms, doubled):
    check_qwen3_omni(doubled, qwen, waveforms)
    assert [len(engine.schedulers) for engine in doubled.engines] == [1, 1, 1, 1, 0, 0]
    assert all(engine.schedulers[0].prefix_queries for engine in doubled.engines[:4])


def test_a_stages_result_and_its_refusal_come_back(doubled, monkeypatch):
    monkeypatch.setattr("antiphon.models.qwen3_omni.talker._GRACE_SECONDS", 0)
    endless = spoken(ONE_WORD, talker={"min_tokens": 4000})
    stopped, unknown = doubled.all([endless, spoken(ONE_WORD, talker={"ignore_eos": True})])
    assert stopped[-1].speech_was_stopped and isinstance(unknown, InvalidRequest)


def test_a_client_that_stops_reading_stops_every_stage_and_no_one_else(doubled, monkeypatch):
    monkeypatch.setattr("antiphon.models.qwen3_omni.voice.MAX_CHUNK", 1)
    monkeypatch.setattr("antiphon.models.qwen3_omni.voice._FIRST_CHUNK", 1)
    for module in "worker.host", "executor.router", "executor.stages":
        monkeypatch.setattr(f"antiphon.{module}.WINDOW", 4)
    monkeypatch.setattr("antiphon.worker.host.MAX_CHOICES", 4)
    request = spoken(STORY, talker={"min_tokens": 4000}, ignore_eos=True, max_tokens=40)

    def frames():
        return max(
            len(each.rows) for engine in doubled.engines[2:4] for each in engine.schedulers[0].sequences
        )

    async def stall():
        async with aclosing(doubled.events(request)) as events:
            while not isinstance(await anext(events), AudioDelta):
                pass
            await at_rest(doubled)
            assert isinstance((await doubled.ask(spoken(ONE_WORD)))[-1], Finished)
            return frames()

    [written] = doubled.run(stall())
    assert 4 < written < 250  # Unchecked, it would write over 560 frames.


def test_no_stage_is_given_text_that_a_slow_client_has_not_been_sent(doubled, monkeypatch):
    """Or speech would overtake its transcript, and an interruption would cut words that had been heard."""
    monkeypatch.setattr("antiphon.worker.host.WINDOW", 3)  # `Started`, and two tokens
    receive, seen = doubled.router.receive, []
    monkeypatch.setattr(doubled.router, "receive", lambda *both: (seen.append(both[1]), receive(*both)))

    async def stall():
        async with aclosing(doubled.events(spoken(STORY, ignore_eos=True, max_tokens=40))) as events:
            await anext(events)
            await at_rest(doubled)

    assert doubled.run(stall()) == [None]
    talker = next(each.request_id for each in seen if isinstance(each, Submit))
    assert sum(isinstance(each, More) and each.request_id == talker for each in seen) == 2


@pytest.mark.parametrize("after", [Started, TextDelta, AudioDelta])
def test_hanging_up_frees_every_worker(doubled, after):
    async def hang_up():
        request = spoken(STORY, talker={"min_tokens": 4000}, ignore_eos=True, max_tokens=2000, n=2)
        async with aclosing(doubled.events(request)) as events:
            while not isinstance(await anext(events), after):
                pass

    assert doubled.run(hang_up(), hang_up()) == [None, None]


@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.parametrize("has_answered", [False, True])
def test_a_lost_replica_fails_only_what_had_begun_to_answer_on_it(doubled, waveforms, stage, has_answered):
    reply = Reply()

    async def ask():
        async for event in doubled.events(spoken(STORY)):
            reply.append(event)

    async def lose():
        pair = [2 * stage, 2 * stage + 1]
        while not (busy := [index for index in pair if doubled.lines[index].legs]) or (
            has_answered and not reply.only(AudioDelta)
        ):
            await asyncio.sleep(0)
        doubled.replace(busy[0])

    error, _ = doubled.run(ask(), lose())
    if has_answered:
        assert isinstance(error, Unavailable) and not reply.only(Finished)
    else:
        assert error is None and len(reply.only(Started)) == 1
        np.testing.assert_allclose(reply.samples, waveforms["long.waveform"].ravel(), rtol=0, atol=1e-4)


def check_minicpm(spread, cases):
    chats = [cases.chat_request(case) for case in cases.chat.values()]
    chats.append(replace(cases.chat_request(cases.chat["text_speech"]), is_streamed=True))
    with Served(cases.tiny, **FLOAT32) as served:
        together = served.all(chats)
    apart = spread.all(chats)
    talks = spread.run(*(spread.ask(cases.duplex_request(x), cases.units(x)) for x in cases.duplex.values()))
    for case, reply in zip(cases.chat.values(), apart, strict=False):
        assert reply.tokens == case["output_ids"]
        assert len(reply.samples) == 960 * len(case.get("speech_tokens", ()))
    for one, other in zip(together, apart, strict=True):
        assert np.array_equal(one.samples, other.samples)
    for case, talk in zip(cases.duplex.values(), talks, strict=True):
        for unit, reaction in zip(case["units"], talk.only(Reaction), strict=True):
            assert reaction.text == unit["text"], case["name"]
            made = sum(call["samples"] for call in unit.get("vocoder_calls", ()))
            assert len(reaction.samples) == (max(made, 24_000) if made and not reaction.ends_turn else made)


def test_minicpms_goldens_hold_and_it_sounds_as_on_one_worker(shared, monkeypatch):
    cases = minicpm_cases.Cases(shared / "models/minicpm-o")
    with Spread(cases.tiny, **APART, **FLOAT32) as spread:
        check_minicpm(spread, cases)
        case, played = next(x for x in cases.duplex.values() if cases.duplex_request(x).speaks), []
        monkeypatch.setattr(Scope, "plays", lambda scope, seconds: played.append((id(scope), seconds)))
        spread.run(spread.ask(cases.duplex_request(case), list(cases.units(case))[:1]))
    assert [seconds for _, seconds in set(played)] == [1] * 3  # Every stage knows that it has a listener.


@pytest.fixture(scope="module")
def bagel(shared):
    return bagel_cases.Cases(shared / "models/bagel")


def check_bagel(spread, bagel):
    drawn = [case for case in bagel.all.values() if "image" in case]
    for case, reply in zip(drawn, spread.all(map(bagel.request, drawn)), strict=True):
        assert bagel.pixel_error(case, reply.only(Drawn)[-1].pixels) <= 1, case["id"]


def test_bagels_goldens_hold_with_its_cache_moved_to_the_denoiser(bagel):
    with Spread(bagel.tiny, devices={0: (0,), 1: (1,)}, **FLOAT32) as spread:
        check_bagel(spread, bagel)


def test_a_stage_with_no_room_for_the_longest_prompt_is_refused_at_the_start(tiny_bagel, tiny_qwen3_omni):
    small = {"stage_shares": {1: {"kv_cache_memory_bytes": 300 * 1536}}, "device": "cpu"}
    for folder in tiny_bagel, tiny_qwen3_omni:
        _, later = placed(EngineConfig(str(folder), devices={1: (1,)}, **small | FLOAT32))
        with pytest.raises(LoadError, match=r"Stage 1 needs room .* The cache holds \d+ tokens: lower"):
            load_model(later)
    with Spread(tiny_bagel, devices={1: (1,)}, max_model_len=300, **small | FLOAT32) as spread:
        drawn, refused = spread.all(
            bagel_cases.picture_request("a " * words, height=64, width=64, num_inference_steps=3)
            for words in (100, 300)
        )
    assert drawn.only(Drawn) and refused.code == "context_length_exceeded"


def test_a_moved_cache_survives_preemption_bit_for_bit(tiny_bagel):
    request = bagel_cases.picture_request("A red boat.", height=64, width=64, num_inference_steps=6)
    with Served(tiny_bagel) as served:
        expected = served.one(request).only(Drawn)[0].pixels

    async def draw():
        async for event in spread.events(request):
            if isinstance(event, Progress):
                for sequence in spread.engines[1].schedulers[0].sequences:
                    preempted.append(sequence.release())
            elif isinstance(event, Drawn):
                pixels = event.pixels
        return pixels

    with Spread(tiny_bagel, device="cpu", devices={1: (1,)}) as spread:
        preempted = []
        assert np.array_equal(*spread.run(draw()), expected) and preempted


def test_a_cascades_voice_may_be_elsewhere(tiny_llama, published):
    published("openai/whisper-tiny")  # Skips where nothing can be downloaded.
    flags = {"tts_voice": "en_US-ljspeech-medium", "device": "cpu", "devices": {1: (1,)}}
    with Spread(tiny_llama, **flags) as spread:
        said, unknown = spread.all(
            SpeechRequest(text="Good morning. It is cold.", voice=voice)
            for voice in (flags["tts_voice"], "x")
        )
        [answer] = spread.all([chat("Hello", voice=flags["tts_voice"], max_tokens=8)])
    assert "".join(each.says for each in said.only(AudioDelta)).replace(" ", "") == "Goodmorning.Itiscold."
    assert len(said.samples) > 20_000 and isinstance(unknown, Exception) and isinstance(answer[-1], Finished)


@pytest.mark.slow
def test_a_deploy_file_gives_each_device_a_process(qwen, waveforms, tmp_path):
    (path := tmp_path / "two.yaml").write_text(
        "stages:\n- {stage_id: 0, devices: '0'}\n- {stage_id: 1, devices: '1'}\n- {stage_id: 2, devices: '1'}"
    )
    before = set(psutil.Process().children())
    with Omni(str(qwen / "tiny"), deploy_config=path, **FLOAT32) as omni:
        workers = set(psutil.Process().children()) - before
        prompt = f"<|im_start|>user\n{STORY}<|im_end|>\n<|im_start|>assistant\n"
        outputs = list(omni.generate(prompt, [SamplingParams(temperature=0)] * 3))
    sound = np.asarray(outputs[-1].outputs[0].multimodal_output["audio"]).ravel()
    np.testing.assert_allclose(sound, waveforms["long.waveform"].ravel(), rtol=0, atol=1e-4)
    assert len(workers) == 2 and not any(each.is_running() for each in workers)
