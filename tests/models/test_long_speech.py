"""The omni models speak and transcribe at any length, and say when something is cut all the same."""

import asyncio
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from antiphon.generation import prompted_asr
from antiphon.models.minicpm_o.talker import Speech
from antiphon.models.qwen3_omni import talker
from antiphon.protocol.events import Finished, Segment, Started, TextDelta
from antiphon.protocol.parts import INPUT_RATE, Audio
from antiphon.protocol.requests import TranscriptionRequest
from antiphon.protocol.sampling import SamplingParams
from antiphon.text.passages import passages
from tests.models.served import FLOAT32, Served, chat


@pytest.fixture(scope="module")
def qwen(tiny_qwen3_omni):
    with Served(tiny_qwen3_omni, **FLOAT32) as served:
        yield served


@pytest.fixture(scope="module")
def minicpm(tiny_minicpm_o):
    with Served(tiny_minicpm_o, **FLOAT32) as served:
        yield served


def saying(served, tokens, **talking):
    """A spoken answer of so many letters, which ends as it should."""
    [letter] = served.model.thinker.tokenizer.encode("a")
    voice = served.model.info.voices[0]
    request = chat(
        "Hi", voice=voice, logit_bias={letter: 100}, stop="a" * tokens, include_stop_str_in_output=True
    )
    return replace(request, later_stages=(SamplingParams(temperature=0, **talking),))


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ([*"a" * 12, ".", '"', " B", "c"], ["a" * 12 + '."', " Bc"]),
        ([*"a" * 12, ".", "5", "。", "好"], ["a" * 12 + ".5。", "好"]),
        ([*"a" * 12, ".", "\n"], ["a" * 12 + ".\n"]),
        ([" a"] * 17, [" a" * 15, " a" * 2]),
        ([bytes([byte]) for byte in ("好" * 7).encode()], ["好" * 6, "好"]),
    ],
)
def test_a_passage_ends_with_a_sentence_or_else_a_word_or_a_character(pieces, expected):
    spelled = [piece if isinstance(piece, bytes) else piece.encode() for piece in pieces]

    async def tokens():
        for token in range(len(pieces)):
            yield token

    async def divided():
        return [
            b"|" if each is None else spelled[each]
            async for each in passages(tokens(), spelled.__getitem__, 16)
        ]

    assert b"".join(asyncio.run(divided())).decode().split("|") == expected


def test_qwen3_omni_says_more_than_its_talker_has_frames_for(qwen, monkeypatch):
    passage = qwen.one(saying(qwen, 8, repetition_penalty=1))  # With no penalty, all passages are alike.
    frames = -(-len(passage.samples) // 1920)
    monkeypatch.setattr(talker, "PASSAGE_TOKENS", 8)
    monkeypatch.setattr(talker, "MAX_FRAMES", frames + 2)
    reply = qwen.one(saying(qwen, 24, repetition_penalty=1))
    assert (reply[-1].reason, len(reply.samples)) == ("stop", len(passage.samples) + 2 * frames * 1920)


def test_a_talker_that_ends_before_it_has_read_its_text_is_cut(qwen, monkeypatch):
    async def ending(scope, opening):
        return [qwen.model.voice._ids.talker_config.codec_eos_token_id], None

    monkeypatch.setattr(qwen.model.voice._talker, "_predict", ending)
    reply = qwen.one(saying(qwen, 8))
    assert (reply.text, reply[-1].reason) == ("a" * 8, "length")


def test_minicpm_o_says_a_long_unstreamed_answer_in_passages(minicpm, monkeypatch):
    read = []

    async def say(self, condition, least, most):
        read.append(len(condition) - 2)
        for _ in range(min(most, 7 * read[-1])):  # The pace of speech
            yield 1

    async def whole(scope, voice, codes):
        return np.zeros(len(codes), np.float32)

    monkeypatch.setattr(Speech, "say", say)
    monkeypatch.setattr(minicpm.model.talking.playing.token2wav, "whole", whole)
    reply = minicpm.one(saying(minicpm, 400))
    assert (read, len(reply.samples), reply[-1].reason) == ([160, 160, 80], 7 * 400, "stop")


@pytest.mark.parametrize(("family", "is_streamed"), [("qwen", True), ("minicpm", True), ("minicpm", False)])
def test_speech_that_meets_the_talkers_limit_says_length(request, family, is_streamed):
    served = request.getfixturevalue(family)
    asked = (saying(served, 4), saying(served, 4, min_tokens=3, max_tokens=3))
    whole, cut = served.all([replace(each, is_streamed=is_streamed) for each in asked])
    assert (whole[-1].reason, cut[-1].reason, cut.text) == ("stop", "length", "aaaa")


def test_a_voice_is_kept_apart_for_each_salt(minicpm, monkeypatch):
    voices, analysed = minicpm.model.talking.playing.token2wav.voices, []
    analyse = voices._analyse
    monkeypatch.setattr(voices, "_analyse", lambda samples: analysed.append(1) or analyse(samples))
    request = replace(saying(minicpm, 1, max_tokens=1), voice_sample=Audio(recording(2)))
    for salt, count in ("one", 1), ("one", 1), ("other", 2):
        minicpm.one(replace(request, cache_salt=salt))
        assert len(analysed) == count


def recording(seconds, pauses=()):
    samples = np.random.default_rng(0).normal(0, 0.1, seconds * INPUT_RATE).astype(np.float32)
    for pause in pauses:
        samples[int((pause - 0.15) * INPUT_RATE) : int((pause + 0.15) * INPUT_RATE)] = 0
    return samples


def writing(monkeypatch, pace):
    """Has the thinker write so many tokens for each second. Returns the tasks that it is set."""
    tasks = []

    async def answer(scope, thinker, question, out, narrator):
        audio, task = question.messages[-1].parts
        tasks.append(task)
        needed, most = round(pace * audio.seconds), question.sampling.max_tokens
        assert len(thinker.render(scope, question).tokens) + most <= thinker.context
        await out.send(Started())
        await out.send(TextDelta(0, 0, "a" * min(needed, most), ()))
        await out.send(Finished(0, "stop" if needed < most else "length"))

    monkeypatch.setattr(prompted_asr, "answer", answer)
    return tasks


@pytest.mark.parametrize("context", [2000, 300])
def test_a_long_and_dense_recording_is_transcribed_whole(qwen, monkeypatch, context):
    tasks = writing(monkeypatch, pace=20)
    monkeypatch.setattr(qwen.model.thinker, "context", context)
    audio = Audio(recording(170, pauses=[25]))
    started, *segments = qwen.one(TranscriptionRequest(audio=audio, languages=("de", "French")))
    assert isinstance(started, Started) and not any(each.is_cut for each in segments)
    assert (segments[0].start, segments[-1].end) == (0, 170)
    assert all(first.end == second.start for first, second in pairwise(segments))
    assert any(abs(each.end - 25) < 0.1 for each in segments)
    assert sum(each.text.count("a") for each in segments) == pytest.approx(20 * 170, abs=len(segments) / 2)
    assert len("".join(each.text for each in segments).split()) == len(segments)
    assert set(tasks) == {"Transcribe the German or French audio into text."}


def test_a_transcript_that_never_ends_is_marked(qwen, monkeypatch):
    writing(monkeypatch, pace=1000)
    segments = qwen.one(TranscriptionRequest(audio=Audio(recording(10)))).only(Segment)
    assert [each.is_cut for each in segments] == [True, True]


def test_a_recording_longer_than_the_context_is_transcribed(minicpm, monkeypatch):
    monkeypatch.setattr(minicpm.model.thinker, "context", 150)
    assert minicpm.one(TranscriptionRequest(audio=Audio(recording(16))))[-1].end == 16
