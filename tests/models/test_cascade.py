"""The default model on the int8 path: what it hears, and that it says what it writes."""

import json
import re
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
import pytest

from antiphon.loader.hub import Source
from antiphon.media.audio import audio_from_array, decode_audio
from antiphon.models.piper.model import Catalogue, PiperVoice
from antiphon.protocol.events import AudioDelta, Finished, Segment, TextDelta
from antiphon.protocol.parts import INPUT_RATE, Audio, Message, Picture, ToolCall
from antiphon.protocol.requests import CompletionRequest, SpeechRequest, Tools, TranscriptionRequest
from antiphon.protocol.sampling import SamplingParams
from tests.models.served import Served, chat

VOICE = "en_US-ljspeech-medium"
STORY = "Tell me a long story about a lighthouse."


@pytest.fixture(scope="module")
def cascade(published):
    published("HuggingFaceTB/SmolVLM-500M-Instruct")
    with Served() as served:
        yield served


@pytest.fixture
def clauses(monkeypatch):
    """The texts that reach the voice."""
    spoken, phonemize = [], PiperVoice.phonemize

    def watched(voice, text):
        spoken.append(text)
        return phonemize(voice, text)

    monkeypatch.setattr(PiperVoice, "phonemize", watched)
    return spoken


def words(text):
    return re.findall(r"[a-z0-9]+", text.lower())


def sound_of(reply):
    return audio_from_array(reply.samples, reply.only(AudioDelta)[0].rate, 600).samples


@cache
def say(cascade, text):
    return sound_of(cascade.one(SpeechRequest(text=text, voice=VOICE, seed=0)))


def hear(cascade, *pieces, **options):
    return cascade.one(TranscriptionRequest(audio=Audio(np.concatenate(pieces, dtype=np.float32)), **options))


def silence(seconds):
    return np.zeros(int(seconds * INPUT_RATE), np.float32)


def noise(seconds, level):
    return np.random.default_rng(0).normal(0, level, int(seconds * INPUT_RATE))


@pytest.mark.parametrize("max_tokens", [1, 10, 60])
def test_every_returned_word_is_spoken_and_no_other(cascade, clauses, max_tokens):
    reply = cascade.one(chat(STORY, voice=VOICE, max_tokens=max_tokens))
    assert words(" ".join(clauses)) == words(reply.text) != []
    assert len(reply.only(AudioDelta)) == len(clauses)
    assert isinstance(reply[-1], Finished)


def test_each_language_has_its_best_voice(cascade):
    voices = cascade.model.info.voices_by_language
    assert voices["en"] == voices["en-us"] == voices["english"] == VOICE
    assert voices["en-gb"].startswith("en_GB-") and voices["de"] == voices["german"]
    assert voices["de"].startswith("de_DE-") and voices["de"].endswith("-medium")


@pytest.mark.parametrize(
    ("settings", "language"),
    [
        ({"language": {"code": "pt_BR"}, "espeak": {"voice": "pt"}}, "pt-br pt portuguese"),
        ({"espeak": {"voice": "en-us"}}, "en-us en english"),
        ({"espeak": {"voice": "de"}}, "de german"),
    ],
)
def test_a_local_voice_has_the_language_of_its_settings(tmp_path, settings, language):
    (tmp_path / "mine.onnx").touch()
    (tmp_path / "mine.onnx.json").write_text(json.dumps(settings))
    assert Catalogue(Source(str(tmp_path / "mine.onnx"))).voices.languages == {"mine": {*language.split()}}


def test_no_markup_is_shown_or_spoken_after_a_result_or_in_a_cut_call(cascade, clauses):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = Tools(({"type": "function", "function": {"name": "get_weather", "parameters": city}},))
    asked = replace(chat("What's the weather in Paris?", voice=VOICE, max_tokens=30), tools=tools)
    called = Message("assistant", (), calls=(ToolCall("a", "get_weather", '{"city": "Paris"}'),))
    told = replace(asked, messages=(*asked.messages, called, Message("tool", ("Sunny",), call_id="a")))
    for request in told, replace(told, tools=None):
        clauses.clear()
        assert "sunny" in words(answer := cascade.one(request).text) and "<" not in answer
        assert words(" ".join(clauses)) == words(answer)
    forced = replace(asked, tools=replace(tools, choice="required"))
    cut = cascade.all([replace(forced, sampling=SamplingParams(max_tokens=most)) for most in range(1, 14)])
    assert {(reply.text, len(reply.samples), reply[-1].reason) for reply in cut} == {("", 0, "length")}


def test_a_marker_that_the_user_asks_for_is_the_answer(cascade):
    assert "<tool_response>" in cascade.one(chat("Repeat this exactly: <tool_response>", max_tokens=12)).text


def test_speech_starts_while_the_text_goes_on(cascade):
    kinds = list(map(type, cascade.one(chat(STORY, voice=VOICE, max_tokens=60, min_tokens=60))))
    assert kinds[: kinds.index(AudioDelta)].count(TextDelta) < 20


def test_a_one_word_answer_30_times_at_once(cascade, clauses):
    replies = cascade.all([chat("What is the capital of France? One word.", voice=VOICE) for _ in range(30)])
    assert [words(reply.text) for reply in replies] == list(map(words, clauses)) == [["paris"]] * 30
    assert all(np.array_equal(reply.samples, replies[0].samples) for reply in replies)
    assert len(sound_of(replies[0])) < 1.5 * INPUT_RATE
    assert words(hear(cascade, sound_of(replies[0])).text) == ["paris"]


def test_a_stop_on_the_first_token_ends_at_once_in_silence(cascade):
    first_word = cascade.one(chat(STORY, max_tokens=1)).text
    reply = cascade.one(chat(STORY, voice=VOICE, stop=first_word))
    assert (reply.text, len(reply.tokens), len(reply.samples), reply[-1].reason) == ("", 1, 0, "stop")


def test_mixed_requests_in_one_batch_equal_their_solo_runs(cascade):
    picture = Picture(np.random.default_rng(0).integers(0, 256, (40, 60, 3), dtype=np.uint8))
    prompts = [(Audio(say(cascade, "Why is the sea salty?")),), (picture, "What is this?"), (STORY,)]
    voices = [VOICE, VOICE, "en_US-john-medium"]
    requests = [
        chat(*parts, voice=voice, seed=4, temperature=0.8, max_tokens=14)
        for parts, voice in zip(prompts, voices, strict=True)
    ]
    alone = [cascade.one(replace(request, cache_salt="alone")) for request in requests]
    for _ in ("computed", "from the prefix cache"):
        replies = cascade.all(requests)
        for reply, expected in zip(replies, alone, strict=True):
            assert reply.tokens == expected.tokens
            assert np.array_equal(reply.samples, expected.samples)
    assert replies[1][-1].cached_tokens == len(replies[1].prompt) - 1 > 64


@pytest.mark.parametrize("after", [TextDelta, AudioDelta])
def test_hanging_up_stops_every_stage(cascade, after):
    requests = [chat(STORY, voice=VOICE, ignore_eos=True, max_tokens=2000, n=n) for n in (1, 2)]
    for reply in cascade.all(requests, hang_up_after=after):
        assert not reply.only(Finished)
        assert len(reply.tokens) < 200


@pytest.mark.parametrize(
    "sound",
    [
        silence(0.001),
        silence(3),
        silence(70),
        noise(1, 0.3),
        noise(8, 1e-4),
        np.concatenate([silence(1), noise(0.3, 0.5), silence(1)]),
        0.4 * np.sin(np.arange(48_000) * 0.17),
    ],
    ids=["an instant", "silence", "long silence", "noise", "hiss", "a burst", "a tone"],
)
def test_no_words_are_invented(cascade, sound):
    assert hear(cascade, sound).text == ""


@pytest.mark.parametrize("gain", [1e-4, 0.01, 1, 3000])
def test_any_loudness(cascade, gain):
    sentence = "Please close the window before you leave."
    assert words(hear(cascade, gain * say(cascade, sentence)).text) == words(sentence)


def test_speech_after_long_pauses_is_heard_and_timed(cascade):
    first, second, last = (
        "Good morning to you all.",
        "The train is late again.",
        "My secret word is elephant.",
    )
    sounds = [
        say(cascade, first),
        silence(18),
        say(cascade, second),
        silence(50),
        say(cascade, last),
        silence(4),
    ]
    starts = np.cumsum([0, *map(len, sounds)])[:-1:2] / INPUT_RATE
    segments = hear(cascade, *sounds, timestamps=True).only(Segment)
    assert [words(segment.text) for segment in segments] == [words(first), words(second), words(last)]
    assert [segment.start for segment in segments] == pytest.approx(starts, abs=1)


@pytest.mark.slow
def test_a_30_and_a_60_second_clip_in_one_batch_lose_nothing(cascade):
    animals = [
        "horse",
        "rabbit",
        "tiger",
        "monkey",
        "chicken",
        "dolphin",
        "spider",
        "turtle",
        "lion",
        "zebra",
        "donkey",
        "penguin",
    ]
    lines = [
        f"On the next day of our long journey we were very surprised to see a {animal}." for animal in animals
    ]
    sounds = [say(cascade, line) for line in lines]
    requests = [TranscriptionRequest(audio=Audio(np.concatenate(sounds[:count]))) for count in (6, 12)]
    assert requests[1].audio.seconds > 50
    for count, reply in zip((6, 12), cascade.all(requests), strict=True):
        assert [word for word in words(reply.text) if word in animals] == animals[:count]
        assert all(before.end <= after.start for before, after in pairwise(reply.only(Segment)))


@pytest.mark.slow
def test_any_text_model_gets_ears_and_a_voice(cascade, published, clauses):
    question = Audio(say(cascade, "What is the capital of France?"))
    folder = published("HuggingFaceTB/SmolLM2-135M-Instruct")
    with Served(folder, asr_model="openai/whisper-base", tts_voice="en_US-john-medium") as served:
        reply = served.one(chat(question, voice="en_US-john-medium", max_tokens=12))
    assert "paris" in words(reply.text)
    assert "paris" in words(" ".join(clauses))


@pytest.mark.slow
def test_a_text_model_answers_unless_there_is_something_to_see(published, tiny_llama):
    published("HuggingFaceTB/SmolVLM-500M-Instruct")
    red = Picture(np.full((8, 8, 3), (255, 0, 0), dtype=np.uint8))
    with Served(text_model=str(tiny_llama), asr_model="none", tts_voice="none") as served:
        assert max(served.one(chat("What colour is this?", max_tokens=1)).prompt) < 270
        assert "red" in words(served.one(chat(red, "What colour is this?", max_tokens=12)).text)


def test_a_change_of_speaker_does_not_end_the_transcript(cascade, shared):
    names = ["jfk.flac", "librispeech-2412-153948-0000.flac", "librispeech-2412-153948-0001.flac"]
    sounds = [decode_audio((shared / "media" / name).read_bytes(), 60).samples for name in names]
    heard = words(hear(cascade, np.concatenate(sounds)[: 30 * INPUT_RATE]).text)
    assert {"americans", "antecedents", "design"} <= set(heard)


@pytest.mark.slow
@pytest.mark.parametrize("text", ["...", "🙂", " - ", "https://example.com"])
def test_text_with_nothing_to_say_is_a_moment_of_silence(cascade, text):
    reply = cascade.one(SpeechRequest(text=text, voice=VOICE))
    assert 0 < len(sound_of(reply)) < INPUT_RATE / 2 and not reply.samples.any()
    assert reply[-1] == Finished(0, "stop")


def test_words_that_outnumber_the_decoders_positions_are_all_heard(cascade, monkeypatch):
    text = """The old keeper climbed the stairs every evening, and he lit the great lamp above the sea.
    Ships from many countries passed the rocks in safety, and nobody ever knew his name.
    When the winter came, he wrote long letters to his sister, who lived in the city."""
    monkeypatch.setattr(cascade.model.asr, "_positions", 44)
    reply = hear(cascade, say(cascade, text))
    assert words(reply.text) == words(text) and not any(each.is_cut for each in reply.only(Segment))
    monkeypatch.setattr(cascade.model.asr, "_positions", 8)
    assert hear(cascade, say(cascade, "The old keeper climbed the stairs every evening."))[-1].is_cut


def test_long_numbers_are_spoken_a_breath_at_a_time(cascade):
    pieces = cascade.one(SpeechRequest(text="987654321987 " * 4, voice=VOICE)).only(AudioDelta)
    seconds = [len(piece.samples) / piece.rate for piece in pieces]
    assert max(seconds) < 20 < sum(seconds)


def test_a_recording_beside_token_ids_is_heard(cascade):
    question = Audio(say(cascade, "Where is the station?"))
    request = CompletionRequest(prompt=(5, 6), media=(question,), sampling=SamplingParams(max_tokens=1))
    spelled = b"".join(map(cascade.model.vlm.tokenizer.piece, cascade.one(request).prompt[2:]))
    assert words(spelled.decode()) == ["where", "is", "the", "station"]
