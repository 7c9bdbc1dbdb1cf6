"""One reader takes every route's form, and goes by the types of the route's fields."""

import numpy as np
import pytest
from fastapi.testclient import TestClient

from antiphon.media.encode import encode_audio
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.events import Started
from antiphon.protocol.info import ModelInfo
from antiphon.server.app import build_app
from antiphon.server.service import Service
from tests.server.served import refusal

FILES = {"file": encode_audio(np.zeros(2400, np.float32), "wav")}
TRANSCRIPTIONS = "/v1/audio/transcriptions"


class Listener:
    config, placements, info = EngineConfig(), (), ModelInfo("m", 0, True, None, ())

    async def run(self, request, conversation):
        self.request = request
        yield Started(())


def serve():
    worker = Listener()
    return TestClient(build_app(Service(worker))), worker


@pytest.mark.parametrize("suffix", ["", "[]", "[0]"])
def test_a_list_may_be_spelled_in_three_ways(suffix):
    client, worker = serve()
    fields = {f"timestamp_granularities{suffix}": "word", f"keywords{suffix}": ["[1]", "b"]}
    client.post(
        TRANSCRIPTIONS, data=fields | {"response_format": "verbose_json"}, files=FILES
    ).raise_for_status()
    assert worker.request.words and worker.request.prompt == "[1], b"


def test_the_last_of_a_repeated_field_counts_and_an_empty_one_does_not():
    client, worker = serve()
    client.post(TRANSCRIPTIONS, data={"seed": ["1", "2"], "temperature": ""}, files=FILES).raise_for_status()
    assert (worker.request.seed, worker.request.temperature) == (2, 0)


@pytest.mark.parametrize(("path", "name"), [(TRANSCRIPTIONS, "file"), ("/v1/audio/voices", "audio_sample")])
def test_text_is_not_taken_for_a_file(path, name):
    client, _ = serve()
    fields = {"name": "a", name: "a.wav"}
    for body in {"data": fields}, {"data": fields, "files": {"other": b"x"}}, {"json": fields}, {}:
        error = refusal(client.post(path, **body))
        assert error["param"] == name and "multipart form" in error["message"]


def test_a_file_sent_for_a_text_is_held_to_the_texts_limit():
    error = refusal(serve()[0].post(TRANSCRIPTIONS, files=FILES | {"prompt": b"a" * 70_000}))
    assert (error["code"], error["param"]) == ("limit_exceeded", "prompt")
