"""What one API key leaves in the server is nothing to another."""

import base64
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from pathlib import Path

import numpy as np
import pytest

from antiphon.media.encode import encode_audio
from antiphon.protocol.caller import TENANT, tenant_of
from antiphon.protocol.errors import AntiphonError, LimitExceeded
from antiphon.protocol.parts import Audio
from antiphon.server.stores import voices
from antiphon.server.stores.tenants import Shelves
from antiphon.server.stores.transcripts import Transcripts
from antiphon.server.stores.voices import SavedVoices
from tests.server.served import refusal, start

FIRST, SECOND = ({"Authorization": f"Bearer {key}"} for key in ("first", "second"))
RELEASED = Path(__file__).parents[1] / "surface/stored"
SAMPLE = Audio(np.zeros(4, np.float32))


@pytest.fixture(scope="module")
def writer(tiny_llama, tmp_path_factory):
    with start(tmp_path_factory.mktemp("writer"), tiny_llama, "--api-key", "first", "second") as served:
        yield served.http


@pytest.fixture(scope="module")
def speaker(tiny_minicpm_o, tmp_path_factory):
    folder = tmp_path_factory.mktemp("speaker")
    for copy in folder / "voices", folder / "voices" / tenant_of(b"retired"):
        shutil.copytree(RELEASED, copy)
    flags = "--dtype", "float32", "--voices-dir", folder / "voices", "--api-key", "first", "second"
    with start(folder, tiny_minicpm_o, *flags) as served:
        yield served


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/v1/responses"])
def test_a_prompt_is_cached_for_its_own_key_alone(writer, path):
    text = f"{path} The code word is swordfish. " * 4
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
    body["cache_salt"] = path  # Apart from other tests' prompts, and the same for both keys
    body |= {"input": text} if "responses" in path else {"prompt": text}

    def cached(key):
        usage = writer.post(path, json=body, headers=key).raise_for_status().json()["usage"]
        return (usage.get("prompt_tokens_details") or usage["input_tokens_details"])["cached_tokens"]

    assert [cached(FIRST), cached(SECOND)] == [0, 0]
    assert min(cached(FIRST), cached(SECOND)) > 100


def test_another_key_s_response_looks_like_one_that_never_was(writer):
    made = writer.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 4}, headers=FIRST).json()
    response_id, item_id = made["id"], made["output"][0]["id"]

    def attempts(key):
        bodies = {"previous_response_id": response_id, "input": "x"}, {"input": [{"id": item_id}]}
        return [
            *(writer.post("/v1/responses", json=body | {"max_tokens": 1}, headers=key) for body in bodies),
            writer.get(f"/v1/responses/{response_id}", headers=key),
            writer.delete(f"/v1/responses/{response_id}", headers=key),
        ]

    foreign = [refusal(reply, 404) for reply in attempts(SECOND)]
    assert [reply.status_code for reply in attempts(FIRST)] == [200] * 4
    assert foreign == [refusal(reply, 404) for reply in attempts(FIRST)]


def test_a_spoken_answer_is_named_only_by_its_own_key(speaker):
    def ask(key, *messages, **fields):
        body = {"messages": [*messages, {"role": "user", "content": "Hi"}], "max_tokens": 2, **fields}
        return speaker.http.post("/v1/chat/completions", json=body, headers=key)

    said = ask(FIRST, modalities=["text", "audio"], sampling_params_list=[{}, {"max_tokens": 4}]).json()
    earlier = {"role": "assistant", "audio": {"id": said["choices"][0]["message"]["audio"]["id"]}}
    assert refusal(ask(SECOND, earlier))["param"] == "messages.0.audio.id"
    assert ask(FIRST, earlier).status_code == 200


def test_a_busy_key_does_not_push_out_what_a_quiet_one_keeps():
    shelves = Shelves(Transcripts, 10_000)

    def shelf(tenant):
        context = Context()
        context.run(TENANT.set, tenant)
        return context.run(shelves.current)

    shelf("quiet").add("kept", "a" * 1000)
    for index in range(100):
        shelf("busy").add(str(index), "b" * 1000)
    assert shelf("quiet").get("kept") and shelf("busy").get("99") and not shelf("busy").get("0")
    assert shelf("quiet").size + shelf("busy").size <= 10_000


def test_a_voice_is_its_key_s_own_and_a_released_one_is_everyone_s(speaker):
    http, noise = speaker.http, np.random.default_rng(0).uniform(-0.3, 0.3, 48_000).astype(np.float32)

    def save(key, name, consent):
        form = {"data": {"name": name, "consent": consent}}
        files = {"audio_sample": ("a.wav", encode_audio(noise, "wav"))}
        http.post("/v1/audio/voices", files=files, headers=key, **form).raise_for_status()

    def listed(key):
        saved = http.get("/v1/audio/voices", headers=key).json()["uploaded_voices"]
        return {voice["name"]: voice["consent"] for voice in saved}

    def speak(key, voice):
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "voice": voice}
        body["sampling_params_list"] = [{}, {"max_tokens": 4}]
        return http.post("/v1/chat/completions", json=body, headers=key)

    save(FIRST, "Mine", "first's")
    assert (listed(FIRST), listed(SECOND)) == ({"Mine": "first's", "Zoë": "yes"}, {"Zoë": "yes"})
    assert base64.b64decode(speak(FIRST, "mine").json()["choices"][0]["message"]["audio"]["data"])
    assert "not a known voice" in refusal(speak(SECOND, "mine"))["message"]
    refusal(http.delete("/v1/audio/voices/Mine", headers=SECOND), 404)
    for name in "Mine", "Zoë":
        save(SECOND, name, "second's")
    assert listed(FIRST) == {"Mine": "first's", "Zoë": "yes"}
    assert listed(SECOND) == {"Mine": "second's", "Zoë": "second's"}
    http.delete("/v1/audio/voices/Zoë", headers=SECOND).raise_for_status()
    assert refusal(http.delete("/v1/audio/voices/Zoë", headers=SECOND), 403)["code"] == "forbidden"
    assert listed(SECOND)["Zoë"] == "yes"
    http.delete("/v1/audio/voices/Zoë", headers=FIRST).raise_for_status()
    assert listed(SECOND) == {"Mine": "second's"}


def test_the_voices_of_a_key_that_has_gone_are_pointed_out(speaker):
    (line,) = [line for line in speaker.greeting.splitlines() if "a key that this server lacks" in line]
    assert all(tenant_of(key) in line for key in (b"retired", b"first", b"second"))


def test_a_long_voice_name_is_refused_before_it_is_normalised(speaker):
    name = "e" + "\u0301\u0323" * 50_000
    for field, value in (("voice", name), ("speaker", name), ("audio", {"voice": name})):
        body = {"messages": [{"role": "user", "content": "Hi"}], field: value}
        error = refusal(speaker.http.post("/v1/chat/completions", json=body, headers=FIRST))
        assert (error["code"], error["param"].partition(".")[0]) == ("limit_exceeded", field)
    assert refusal(speaker.http.delete(f"/v1/audio/voices/{name[:2000]}", headers=FIRST))["param"] == "name"


def test_saves_at_once_do_not_pass_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(voices, "MAX_VOICES", 3)
    saved = SavedVoices(tmp_path)
    with ThreadPoolExecutor(16) as threads:
        saves = [threads.submit(saved.save, {"name": str(index)}, SAMPLE) for index in range(16)]
    assert len(saved.described()) == 3
    assert sum(isinstance(save.exception(), LimitExceeded) for save in saves) == 13


def test_a_folder_that_cannot_be_changed_is_named_as_the_cause(tmp_path, monkeypatch):
    saved = SavedVoices(tmp_path)
    saved.save({"name": "a"}, SAMPLE)

    def unlink(path):  # Root may change any folder, whatever its mode.
        raise OSError(30, os.strerror(30))

    with monkeypatch.context() as patch, pytest.raises(AntiphonError, match=r"deleted in --voices-dir: Read"):
        patch.setattr(os, "unlink", unlink)
        saved.delete("a")
