"""`semantic_vad`, first around a worker that hears what it is told to, and then with the default model."""

import asyncio
import functools
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from antiphon.models.whisper.hypothesis import Hypothesis
from antiphon.protocol.errors import Unavailable
from antiphon.protocol.events import AudioDelta, Finished, Logprob, Segment, Started, TextDelta
from antiphon.protocol.info import ModelInfo
from antiphon.protocol.requests import TranscriptionRequest
from antiphon.server.realtime.conversation import Conversation
from antiphon.server.service import Service
from benchmarks.inputs.audio import RATE, decode, synthesise, to_wav
from tests.realtime.line import TEXT, Line, encoded, kinds, message, of, pcm, silence
from tests.server.served import refusal, text_part, url_part, words

INFO = ModelInfo("scripted", 4096, hears=True, sight=None, voices=("a",), hears_by_transcript=True)
VOICE = "en_US-ljspeech-medium"
TURN = [f"input_audio_buffer.{name}" for name in ("speech_started", "speech_stopped", "committed")]


class Scripted:
    """Each recording has the words `heard`, and `chance` is that of a full stop after them."""

    no_speech = 0.1

    def __init__(self, heard, language="english", chance=0.5, **info):
        self.info, self.heard, self._language, self._chance = replace(INFO, **info), heard, language, chance
        self.recordings, self.questions = [], []
        self.may_hear, self.may_finish = asyncio.Event(), asyncio.Event()
        self.may_hear.set()
        self.may_finish.set()

    async def run(self, request, conversation=None, sound=None):
        yield Started()
        if isinstance(request, TranscriptionRequest):
            if sound:  # Its live words come only at the end.
                [piece async for piece in sound]
            self.recordings.append(request.audio.seconds)
            await self.may_hear.wait()
            if isinstance(self.heard, Exception):
                raise self.heard
            yield Segment(0, 1, self.heard, language=self._language, no_speech_probability=self.no_speech)
        elif request.continue_final_message:
            self.questions.append(request.messages[0].parts[0])
            if isinstance(self._chance, Exception):
                raise self._chance
            likely = Logprob(1, b" and", math.log(1 - self._chance)), Logprob(2, b".", math.log(self._chance))
            yield TextDelta(0, 1, " and", (replace(likely[0], alternatives=likely),))
        else:
            yield TextDelta(0, 1, "Well.", ())
            if request.voice:
                yield AudioDelta(0, silence(0.1), 24_000)
            await self.may_finish.wait()
            yield Finished(0, "stop")


class Talk:
    """A conversation in this process."""

    def __init__(self, worker, turn_model=None, **detection):
        service = Service(worker, turn_model=turn_model)
        service.metrics = SimpleNamespace(watch=lambda events: events)
        heard = {"format": {"rate": RATE}, "turn_detection": {"type": "semantic_vad"} | detection}
        self.conversation = Conversation(service, {"audio": {"input": heard}})
        self._events = self.conversation.events()

    async def send(self, kind, **fields):
        """The events that have come once the server has nothing left to do."""
        await self.conversation.receive({"type": kind, **fields})
        for _ in range(100):
            await asyncio.sleep(0)
        self.conversation.emit("end")
        events = []
        while (event := await anext(self._events))["type"] != "end":
            assert event["type"] != "error", event
            events.append(event)
        return events

    async def say(self, *pieces, packet=None):
        samples = np.concatenate([silence(each, RATE) if np.isscalar(each) else each for each in pieces])
        events, packet = [], packet or len(samples)
        for start in range(0, len(samples), packet):
            audio = encoded(pcm(samples[start : start + packet]))
            events += await self.send("input_audio_buffer.append", audio=audio)
        return events

    async def answer(self, is_sent=False):
        await self.send("conversation.item.create", item=message("Hello"))
        events = await self.send("response.create")
        assert bool(of(events, "response.done")) == is_sent
        if is_sent:
            self.conversation._session.plays_until += 3600
        return of(events, "output_item.added")[0]["item"]["id"]


def in_loop(test):
    """Runs it with `asyncio.run`, under the signature that pytest reads."""

    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(test(*arguments, **fixtures))

    return run


@pytest.fixture(scope="module")
def phrase(shared):
    """1.3 s of speech with no pause in it. Only its sound matters to the scripted worker."""
    return decode((shared / "media/common-voice-651325.mp3").read_bytes())[
        int(0.85 * RATE) : int(2.15 * RATE)
    ]


@pytest.fixture(scope="module")
def word(phrase):
    return phrase[: int(0.4 * RATE)]


async def waited(worker, phrase, packet=None, **options):
    """How much longer than `server_vad`, in whole tenths of a second."""
    ends = []
    for talk in Talk(Scripted("Yes."), type="server_vad"), Talk(worker, **options):
        [stopped] = of(await talk.say(0.3, phrase, 4.5, packet=packet), "speech_stopped")
        ends.append(stopped["audio_end_ms"])
    return round((ends[1] - ends[0]) / 1000, 1)


@pytest.mark.parametrize("packet", [None, 320])
@pytest.mark.parametrize(
    ("heard", "eagerness", "longer"),
    [
        ("What is it made of?", "auto", 0),
        ("What is it made of?", "high", -0.2),
        ("A table for.", "high", 0.5),
        ("A table for.", "auto", 1.5),
        ("A table for.", "low", 3.5),
    ],
)
@in_loop
async def test_eagerness_sets_the_wait_for_an_unfinished_turn(phrase, heard, eagerness, longer, packet):
    assert await waited(Scripted(heard), phrase, packet, eagerness=eagerness) == longer


@pytest.mark.parametrize(
    ("worker", "longer", "is_asked"),
    [
        ({"heard": "When does the next?", "chance": 0.001}, 1.5, True),
        ({"heard": "When does the next?", "chance": 0.001, "is_remote": True}, 0, False),
        ({"heard": "When does the next?", "chance": Unavailable("No.")}, 0, True),
        ({"heard": "Twenty five", "chance": 0.001}, 0, False),
        ({"heard": "Mach das Licht an.", "chance": 0.001, "language": "german"}, 0, False),
        ({"heard": "Ich möchte einen...", "language": "german"}, 1.5, False),
        ({"heard": "A table for.", "hears_by_transcript": False}, 1.5, False),
        ({"heard": "A table for.", "hears_live": True}, 1.5, False),
        ({"heard": "A table for two.", "hears_live": True}, 0, True),
        ({"heard": Unavailable("No.")}, 0, False),
        ({"heard": ""}, 0, False),
    ],
)
@in_loop
async def test_each_kind_of_model_gives_the_signs_that_it_has(phrase, worker, longer, is_asked):
    assert await waited(worker := Scripted(**worker), phrase) == longer
    assert bool(worker.questions) == is_asked


@pytest.mark.parametrize(("chance", "longer"), [(0.1, 1.5), (0.9, 0)])
@in_loop
async def test_a_turn_model_may_find_a_whole_sentence_unfinished(phrase, chance, longer):
    assert await waited(Scripted("A table for two."), phrase, turn_model=lambda _: chance) == longer


@in_loop
async def test_a_finished_turn_is_transcribed_once_and_a_long_one_is_judged_by_its_end(phrase):
    talk = Talk(worker := Scripted("That is all."))
    assert len(of(await talk.say(0.3, phrase, 1), "response.created")) == len(worker.recordings) == 1
    talk = Talk(worker := Scripted("That is all."))
    assert len(of(await talk.say(0.3, *[phrase] * 12, 1), "response.created")) == 1
    assert worker.recordings[0] == 10 < worker.recordings[1]


@pytest.mark.parametrize("is_sent", [False, True])
@pytest.mark.parametrize("heard", ["Mm-hmm.", "Oh, okay.", "", "..."])
@pytest.mark.parametrize("hears_live", [False, True])
@in_loop
async def test_a_backchannel_or_a_cough_leaves_no_trace_in_an_answer(word, heard, is_sent, hears_live):
    talk = Talk(worker := Scripted(heard, hears_live=hears_live))
    if not is_sent:
        worker.may_finish.clear()
    await talk.answer(is_sent)
    assert await talk.say(0.3, word, 3) == []
    assert len(worker.recordings) == 1


@pytest.mark.parametrize("heard", ["Stop.", "Wait, no.", "Yes.", Unavailable("No.")])
@in_loop
async def test_other_words_interrupt_as_soon_as_they_are_said(word, heard):
    talk = Talk(worker := Scripted(heard))
    worker.may_finish.clear()
    await talk.answer()
    events = await talk.say(0.3, word, 0.25)
    assert kinds(events)[0] == TURN[0]
    assert events[0]["audio_start_ms"] < 300
    assert of(events, "response.done")[0]["response"]["status_details"]["reason"] == "turn_detected"
    assert kinds(await talk.say(0.5))[:2] == TURN[1:]


@pytest.mark.parametrize(("heard", "interrupts"), [("Thank you.", False), ("Stop.", True)])
@in_loop
async def test_of_words_that_the_recogniser_doubts_only_an_objection_interrupts(word, heard, interrupts):
    talk = Talk(worker := Scripted(heard))
    worker.no_speech = 0.5
    await talk.answer(is_sent=True)
    assert bool(await talk.say(0.3, word, 1)) == interrupts


@in_loop
async def test_speech_that_goes_on_interrupts_before_its_words_are_known(phrase):
    talk = Talk(worker := Scripted("Mm-hmm."))
    await talk.answer(is_sent=True)
    worker.may_hear.clear()
    assert kinds(await talk.say(0.3, phrase[:RATE])) == TURN[:1]


@in_loop
async def test_okay_is_a_turn_if_the_answer_is_over_by_its_end(word):
    talk = Talk(Scripted("Okay."))
    item_id = await talk.answer(is_sent=True)
    assert await talk.say(0.3, word, 0.25) == []
    await talk.send("conversation.item.truncate", item_id=item_id, audio_end_ms=50)
    events = await talk.say(0.5)
    assert kinds(events)[:3] == TURN
    assert of(events, "response.created")


@pytest.mark.parametrize("is_over_an_answer", [False, True])
@pytest.mark.parametrize("verb", ["clear", "commit"])
@in_loop
async def test_a_call_may_empty_the_buffer_while_its_sound_waits_for_words(word, verb, is_over_an_answer):
    talk = Talk(worker := Scripted("Stop."))
    if is_over_an_answer:
        await talk.answer(is_sent=True)
    worker.may_hear.clear()
    sound = np.concatenate([silence(0.3, RATE), word, silence(1, RATE)])
    hearing = asyncio.create_task(talk.conversation.hear(sound, RATE))
    await talk.send("session.update", session={})
    assert worker.recordings
    assert not hearing.done()
    await talk.send(f"input_audio_buffer.{verb}")
    worker.may_hear.set()
    await hearing
    assert not of(await talk.say(1), "speech_stopped")
    assert [kind for kind in kinds(await talk.say(word, 1)) if kind in TURN] == TURN


@in_loop
async def test_a_turn_of_only_punctuation_gets_no_answer(phrase):
    events = await Talk(Scripted("...")).say(0.3, phrase, 1)
    assert of(events, "committed")
    assert not of(events, "response.created")


@in_loop
async def test_a_response_that_is_asked_for_after_a_wordless_turn_is_empty():
    talk = Talk(Scripted(""))
    await talk.say(1)
    await talk.send("input_audio_buffer.commit")
    events = await talk.send("response.create")
    assert of(events, "response.done")[0]["response"]["status"] == "completed"
    assert not of(events, "delta")


def test_whisper_drops_a_few_unsure_words_but_not_a_sentence_or_a_sure_word():
    def is_dropped(tokens, logprob):
        return Hypothesis([0] * tokens, "en", logprob, no_speech_probability=0.5, ended=True).is_silence

    assert [is_dropped(3, -1.1), is_dropped(20, -1.1), is_dropped(3, -0.6)] == [True, False, False]


def test_a_booking_with_a_pause_in_it_is_one_turn(cascade):
    halves = (
        synthesise(text, VOICE) for text in ("I would like to book a table for", "four people on Friday")
    )
    sound = np.concatenate([piece for half in halves for piece in (half, silence(0.8, RATE))])
    sound = np.concatenate([sound, silence(2, RATE)])
    heard = {"format": {"type": "audio/pcm", "rate": RATE}, "transcription": {"model": "whisper-1"}}
    for kind, turns in ("server_vad", 2), ("semantic_vad", 1):
        with Line(cascade) as line:
            line.types = None  # OpenAI has one rate.
            detection = {"type": kind, "create_response": False}
            line.update(TEXT, audio={"input": heard | {"turn_detection": detection}})
            line.append(sound)
            events = line.settle()
            assert len(of(events, "speech_stopped")) == turns
            while len(transcripts := of(events, "transcription.completed")) < turns:
                events.append(line.read())
    assert {"book", "table", "friday"} <= set(words(transcripts[0]["transcript"]))


def test_a_recording_with_no_words_is_refused_unless_something_else_is_asked(cascade):
    quiet = to_wav(silence(1, RATE))
    assert refusal(cascade.answer(url_part("audio", quiet), text_part(" ")))["code"] == "no_speech"
    part = {"type": "input_audio", "input_audio": {"data": encoded(quiet), "format": "wav"}}
    body = {"input": [{"role": "user", "content": [part]}], "stream": True}
    assert refusal(cascade.http.post("/v1/responses", json=body))["code"] == "no_speech"
    assert cascade.answer(part, text_part("Hello"), max_tokens=1).is_success
    silent, typed = {"role": "user", "content": [part]}, {"role": "user", "content": "Hello"}
    for messages in [typed, silent], [silent, {"role": "assistant", "content": "Pardon?"}, typed]:
        assert cascade.chat(messages, max_tokens=1, modalities=["text"]).is_success
