"""Spoken answers, in OpenAI's shape and vLLM-Omni's."""

import base64

import numpy as np
import pytest

from antiphon.media.audio import decode_audio
from tests.server.served import HELLO, checked, events, read_wav, refusal, words
from tests.server.test_chat import accumulated, prompt_of, whole

QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in a full sentence."}]
STORY = [{"role": "user", "content": "Tell me a long story about a dog."}]
SPOKEN = {"messages": QUESTION, "modalities": ["text", "audio"], "temperature": 0, "max_tokens": 12}
PCM = {"voice": "alloy", "format": "pcm16"}


@pytest.fixture(scope="module")
def reference(cascade):
    (choice,) = whole(cascade, audio={"voice": "alloy", "format": "wav"}, **SPOKEN).choices
    return choice, base64.b64decode(choice.message.audio.data)


def test_one_choice_holds_text_audio_and_transcript(cascade, reference):
    choice, file = reference
    assert "Paris" in choice.message.content == choice.message.audio.transcript
    assert cascade.hear(file) == words(choice.message.content)
    facts = {"format": "wav", "sample_rate_hz": 24_000, "frame_count": len(read_wav(file)), "channels": 1}
    assert choice.audio_metadata == facts


@pytest.mark.parametrize("ask", [whole, accumulated])
@pytest.mark.parametrize("format", ["wav", "mp3", "flac", "opus", "aac", "pcm16"])
def test_every_format_holds_the_same_speech(cascade, reference, ask, format):
    choice, file = reference
    audio = ask(cascade, audio={"voice": {"id": "Nova"}, "format": format}, **SPOKEN).choices[0].message.audio
    data = base64.b64decode(checked(audio).data, validate=True)
    assert audio.transcript == choice.message.content
    if format in ("wav", "pcm16"):
        assert data[44 * (format == "wav") :] == file[44:]
    else:  # Lossy codecs pad.
        assert decode_audio(data, 60).seconds == pytest.approx(len(read_wav(file)) / 24_000, abs=0.12)


def test_openais_stream_on_the_wire(cascade):
    *chunks, done = events(cascade.chat(audio=PCM, stream=True, **SPOKEN))
    first, *middle, expiry, end = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert (first["role"], list(expiry["audio"]), end, done) == ("assistant", ["expires_at"], {}, "[DONE]")
    assert {(*delta, *delta["audio"]) for delta in middle} == {("audio", "transcript"), ("audio", "data")}
    assert [bool(chunk["choices"][0]["finish_reason"]) for chunk in chunks] == [False] * (len(chunks) - 1) + [
        True
    ]


@pytest.mark.parametrize("modalities", [["text", "audio"], ["audio"]])
def test_vllm_omnis_stream_is_whole_files(cascade, reference, modalities):
    *chunks, _ = events(cascade.chat(stream=True, **SPOKEN | {"modalities": modalities}))
    text, pieces = "", []
    for chunk in chunks:
        (choice,) = chunk["choices"]
        if chunk["modality"] == "text":
            text += choice["delta"]["content"]
        elif choice["delta"]:
            pieces.append(read_wav(base64.b64decode(choice["delta"]["content"])))
            assert choice["audio_metadata"]["frame_count"] == len(pieces[-1])
    assert text == (reference[0].message.content if "text" in modalities else "")
    assert np.array_equal(np.concatenate(pieces), read_wav(reference[1]))


def test_each_choice_has_its_own_speech(cascade):
    fields = SPOKEN | {"messages": STORY, "temperature": 1, "seed": 1, "n": 2, "audio": PCM}
    one, other = (
        [
            (choice.message.audio.transcript, choice.message.audio.data)
            for choice in ask(cascade, **fields).choices
        ]
        for ask in (whole, accumulated)
    )
    assert one == other and one[0] != one[1]
    for text, data in one:
        assert base64.b64decode(data) == cascade.say(text, "pcm")


@pytest.mark.parametrize("ask", [whole, accumulated])
def test_an_audio_id_stands_for_its_words(cascade, ask):
    audio = ask(cascade, audio=PCM, **SPOKEN).choices[0].message.audio
    by_id, by_text = {"audio": {"id": audio.id}}, {"content": audio.transcript}
    one, other = (
        prompt_of(cascade, [*QUESTION, {"role": "assistant"} | said, *HELLO]) for said in (by_id, by_text)
    )
    assert one == other


def test_every_word_of_a_cut_answer_is_spoken(cascade):
    (choice,) = whole(cascade, audio=PCM, **SPOKEN | {"messages": STORY, "max_tokens": 10}).choices
    assert choice.finish_reason == "length"
    assert base64.b64decode(choice.message.audio.data) == cascade.say(choice.message.content, "pcm")


@pytest.mark.slow
def test_a_long_story_is_spoken_to_its_end_while_it_is_written(cascade):
    fields = SPOKEN | {"messages": STORY, "max_tokens": 100, "min_tokens": 100}
    *chunks, _ = events(cascade.chat(audio=PCM, stream=True, **fields))
    updates = [chunk["choices"][0]["delta"].get("audio", {}) for chunk in chunks]
    text, data = ("".join(update.get(key, "") for update in updates) for key in ("transcript", "data"))
    assert base64.b64decode(data) == cascade.say(text, "pcm")
    assert any(
        "transcript" in update for update in updates[["data" in each for each in updates].index(True) :]
    )


def test_a_one_word_answer_thirty_times(cascade):
    fields = SPOKEN | {
        "messages": [{"role": "user", "content": "Is snow white? Answer yes or no."}],
        "max_tokens": 1,
    }
    messages = [whole(cascade, audio=PCM, **fields).choices[0].message for _ in range(30)]
    assert {(each.content, base64.b64decode(each.audio.data)) for each in messages} == {
        ("Yes", cascade.say("Yes", "pcm"))
    }


@pytest.mark.parametrize("ask", [whole, accumulated])
def test_a_stop_at_the_first_token_ends_with_no_sound(cascade, reference, ask):
    reply = ask(cascade, audio=PCM, stop=reference[0].message.content[0], **SPOKEN)
    audio = checked(reply.choices[0].message.audio)
    assert (audio.transcript, audio.data, reply.usage.completion_tokens) == ("", "", 1)


def test_the_text_keeps_markup_that_is_not_spoken(cascade):
    messages = [*HELLO, {"role": "assistant", "content": "- **Red** apples\n" * 5 + "- **Red** apples"}]
    fields = SPOKEN | {"messages": messages, "stop": "apples", "extra_body": {"continue_final_message": True}}
    message = whole(cascade, audio=PCM, **fields).choices[0].message
    assert message.content == "\n- **Red** "
    assert base64.b64decode(message.audio.data) == cascade.say("Red.", "pcm")


def test_under_omni_every_text_chunk_has_content_and_stage_metrics_may_be_asked_for(strict):
    *chunks, _ = events(
        strict.chat(modalities=["text"], max_tokens=3, stream=True, return_stage_metrics=True)
    )
    assert chunks[-1]["choices"][0]["finish_reason"]
    assert all(isinstance(chunk["choices"][0]["delta"]["content"], str) for chunk in chunks)


def test_defaults_follow_the_omni_flag(cascade, strict):
    def message(served, **fields):
        return served.chat(max_tokens=2, temperature=0, **fields).json()["choices"][0]["message"]

    assert "audio" not in message(cascade) and "audio" not in message(strict, modalities=["text"])
    for spoken in (
        message(strict),
        message(cascade, speaker="EN_us-ljspeech-medium"),
        message(cascade, audio={"format": None}),
    ):
        assert len(read_wav(base64.b64decode(spoken["audio"]["data"]))) > 0
    assert message(strict, modalities=["audio"])["content"] is None
    codes = [refusal(served.chat(voice="nobody"))["code"] for served in (cascade, strict)]
    assert codes == ["invalid_value", 400]
    speech = [served.http.post("/v1/audio/speech", json={"input": "Hi"}) for served in (cascade, strict)]
    assert [reply.headers["content-type"] for reply in speech] == ["audio/mpeg", "audio/wav"]
