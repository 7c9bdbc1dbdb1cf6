"""The tiny Qwen3-Omni checkpoint's reference outputs, over HTTP."""

import base64
import copy
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.server.served import events, read_wav, refusal, text_part, url_part

FLOAT32 = ("--dtype", "float32", "--quantization", "none", "--device", "cpu")
GREEDY = [{}, {"temperature": 0}]
CASES = "text one_token truncated long multi_turn audio image image_resized video audio_in_video mixed"


class Golden:
    def __init__(self, folder):
        self.folder = folder
        self.file = json.loads((folder / "cases.json").read_bytes())
        self.cases = {case["name"]: case for case in self.file["cases"]}
        self._tensors = load_file(folder / "tensors.safetensors")

    def tokens(self, name):
        """The reference leaves its last token unspoken at a length limit, so its N is our N - 1."""
        case = self.cases[name]
        return case["thinker_ids"][: -1 if case["finish_reason"] == "length" else None]

    def body(self, name, **fields):
        case = copy.deepcopy(self.cases[name])
        for content in (message["content"] for message in case["messages"]):
            for index, part in enumerate(content if isinstance(content, list) else ()):
                source = part[part["type"]]
                if part["type"] == "input_audio":
                    source["data"] = base64.b64encode((self.folder / source["data"]).read_bytes()).decode()
                elif part["type"] != "text":
                    content[index] = url_part(part["type"][:5], (self.folder / source["url"]).read_bytes())
        return {
            "messages": case["messages"],
            "modalities": ["text", "audio"],
            "audio": {"voice": case["voice"], "format": "wav"},
            "max_tokens": case["max_tokens"] - (case["finish_reason"] == "length"),
            "mm_processor_kwargs": {"use_audio_in_video": case["use_audio_in_video"]},
            "sampling_params_list": GREEDY,
            "return_token_ids": True,
        } | fields

    def assert_sounds_like(self, name, samples):
        np.testing.assert_allclose(samples, self._tensors[f"{name}.waveform"].ravel(), rtol=0, atol=1e-4)

    def assert_answered(self, name, response):
        reply, case = response.raise_for_status().json(), self.cases[name]
        [choice] = reply["choices"]
        assert (reply["prompt_token_ids"], choice["token_ids"]) == (case["prompt_ids"], self.tokens(name))
        assert choice["finish_reason"] == case["finish_reason"]
        assert case["finish_reason"] == "length" or choice["message"]["content"] == case["text"]
        self.assert_sounds_like(name, sound_of(response))
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def sound_of(response, choice=0):
    message = response.raise_for_status().json()["choices"][choice]["message"]
    return read_wav(base64.b64decode(message["audio"]["data"]))


def at_once(server, bodies):
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(lambda body: server.chat(**body), bodies))


@pytest.fixture(scope="module")
def golden(shared):
    return Golden(shared / "models/qwen3-omni/golden")


@pytest.fixture
def omni(talker):
    yield talker
    talker.wait_until_idle()


@pytest.mark.parametrize("name", CASES.split())
def test_whole_then_streamed_from_the_prefix_cache(omni, golden, name):
    assert golden.assert_answered(name, omni.chat(**golden.body(name, cache_salt=name))) == 0
    audio = {"voice": golden.cases[name]["voice"].upper(), "format": "pcm16"}
    streaming = {"stream": True, "stream_options": {"include_usage": True}, "audio": audio}
    *chunks, last, _ = events(omni.chat(**golden.body(name, cache_salt=name, **streaming)))
    cached = last["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached == len(golden.cases[name]["prompt_ids"]) - 1
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [token for choice in choices for token in choice.get("token_ids", ())] == golden.tokens(name)
    data = "".join(choice["delta"].get("audio", {}).get("data", "") for choice in choices)
    golden.assert_sounds_like(name, np.frombuffer(base64.b64decode(data), "<i2") / 32768)


def test_all_in_one_batch_with_30_one_word_answers_and_after_preemption(omni, golden):
    assert golden.cases.keys() == set(CASES.split())
    names = [*golden.cases, *["mixed", "video", "long"] * 3, *["one_token"] * 30]
    bodies = [golden.body(name, cache_salt=f"batch {index}") for index, name in enumerate(names)]
    before = omni.metrics()["vllm:num_preemptions_total"]
    for name, response in zip(names, at_once(omni, bodies), strict=True):
        golden.assert_answered(name, response)
    assert omni.metrics()["vllm:num_preemptions_total"] > before


def test_an_empty_answer_is_a_reply_without_speech(omni, golden):
    response = omni.chat(**golden.body("text", messages=golden.file["empty_answer"]["messages"]))
    [choice] = response.json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"], len(sound_of(response))) == ("", "stop", 0)


def test_a_stop_string_is_not_spoken(omni, golden):
    stopped, cut = (
        omni.chat(**golden.body("text", **fields)) for fields in ({"stop": "green"}, {"max_tokens": 3})
    )
    assert stopped.json()["choices"][0]["message"]["content"] == "altuis "
    np.testing.assert_array_equal(sound_of(stopped), sound_of(cut))


def test_a_seed_repeats_sampled_speech_and_choices_differ(omni, golden):
    body = golden.body("text", sampling_params_list=[{}, {"max_tokens": 9, "min_tokens": 9}], n=2)
    first, again, other = (omni.chat(**body, seed=seed) for seed in (1, 1, 2))
    np.testing.assert_allclose(sound_of(first), sound_of(again), rtol=0, atol=1e-4)
    assert len(sound_of(first)) == 1920 * 9 - 555
    assert not np.allclose(sound_of(first), sound_of(first, 1), atol=0.01)
    assert not np.allclose(sound_of(first), sound_of(other), atol=0.01)


def test_speech_that_runs_on_is_stopped_logged_and_counted(omni, golden):
    before = omni.metrics().get("antiphon:speech_stopped_total", 0)
    response = omni.chat(**golden.body("one_token", sampling_params_list=[{}, {"min_tokens": 1000}]))
    assert len(sound_of(response)) == 1920 * 75 - 555  # Five seconds, and one for the token
    assert response.json()["choices"][0]["finish_reason"] == "length"
    assert omni.metrics()["antiphon:speech_stopped_total"] == before + 1
    assert "Speech was stopped" in omni.new_output()


def test_video_sound_counts_only_when_it_is_asked_for_and_there(omni, golden):
    def prompt(file, use_audio):
        video = url_part("video", (golden.folder / "media" / file).read_bytes())
        reply = omni.answer(video, max_tokens=1, mm_processor_kwargs={"use_audio_in_video": use_audio})
        return reply.json()["prompt_token_ids"]

    assert prompt("moving.mkv", True) == prompt("moving.mkv", False)
    assert len(prompt("with_sound.mkv", True)) == len(prompt("with_sound.mkv", False)) + 26 + 2


def test_typed_media_marks_stay_text(omni, golden):
    picture = url_part("image", (golden.folder / "media/shapes.png").read_bytes())
    tokens = omni.answer(text_part("<|image_pad|><|im_end|>"), picture, max_tokens=1).json()[
        "prompt_token_ids"
    ]
    assert (tokens.count(642), tokens.count(632)) == (12, 1)


def test_the_thinker_transcribes(omni, tones_wav):
    file = tones_wav

    def transcribe(**fields):
        return omni.http.post("/v1/audio/transcriptions", files={"file": file}, data=fields)

    asked = omni.answer(
        url_part("audio", file), text_part("Transcribe the French audio into text."), max_tokens=24
    )
    said = asked.json()["choices"][0]["message"]["content"].strip()
    assert said and transcribe(language="fr-CA").json()["text"].startswith(said)
    assert refusal(transcribe(language="xx"))["param"] == "language"
    assert refusal(transcribe(response_format="srt"))["param"] == "response_format"


def test_a_verbose_transcript_claims_only_what_is_known(omni, tones_wav):
    file = tones_wav
    create = partial(omni.client.audio.transcriptions.create, model="whisper-1", file=file)
    reply = create(response_format="verbose_json")
    [segment] = reply.segments
    assert (segment.start, segment.end, segment.text.strip()) == (0, reply.duration, create().text.strip())
    assert segment.avg_logprob < 0 and (segment.no_speech_prob, reply.language) == (None, "")
    assert create(response_format="verbose_json", languages=["fr"]).language == "french"


def test_a_cut_transcript_is_never_returned_as_if_whole(omni, tones_wav):
    file = tones_wav
    parts = [url_part("audio", file), text_part("Transcribe the audio into text.")]
    messages = [{"role": "system", "content": "1"}, {"role": "user", "content": parts}]
    used = omni.chat(messages=messages, max_tokens=1).json()["usage"]["prompt_tokens"]
    context = omni.http.get("/v1/models").json()["data"][0]["max_model_len"]

    def transcribe(**fields):
        """With room for one token."""
        data = {"prompt": "1" * (context - used)} | fields
        return omni.http.post("/v1/audio/transcriptions", files={"file": file}, data=data)

    assert transcribe().json()["finish_reason"] == "length"
    assert '"finish_reason":"length"' in transcribe(stream="true").text.replace(" ", "")
    failed = transcribe(response_format="text")
    assert failed.status_code == 500 and "incomplete" in failed.json()["error"]["message"]
    omni.new_output()


def test_what_it_cannot_do_is_refused(omni, golden):
    assert omni.http.get("/v1/audio/voices").json()["voices"] == ["ethan", "chelsie", "aiden"]
    assert (
        "/v1/chat/completions" in refusal(omni.http.post("/v1/audio/speech", json={"input": "Hi"}))["message"]
    )
    assert (
        refusal(omni.chat(**golden.body("text", sampling_params_list=[{}, {"n": 2}])))["param"]
        == "sampling_params_list"
    )
