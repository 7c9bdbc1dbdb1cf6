"""The shapes of replies that the tiny checkpoint never causes, from a worker that follows a script."""

import numpy as np
import pytest
from fastapi.testclient import TestClient

from antiphon.media.image import encode_image
from antiphon.models.bagel.flow import OPTIONS
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.events import Drawn, Finished, Progress, Started, TextDelta
from antiphon.protocol.info import ModelInfo, Sight
from antiphon.server.app import build_app
from antiphon.server.conventions import OPENAI, VLLM_OMNI
from antiphon.server.service import Service
from tests.server.served import HELLO, events, refusal, url_part

PIXELS = np.zeros((16, 32, 3), np.uint8)
PLAN = "Red, round.\n\nAn apple."


class Scripted:
    config, placements = EngineConfig(), ()

    def __init__(self, drawing_side):
        sight = Sight(64, 64, 1, 1)
        self.info = ModelInfo(
            "m", 99, False, sight, (), reasons=True, drawing_side=drawing_side, options=OPTIONS
        )

    def check(self):
        pass

    async def run(self, request, *_, **__):
        self.request = request
        yield Started((1, 2))
        for reasoning, text in [("", ""), ("Red,", ""), (" round.", ""), ("", "An"), ("", " apple.")]:
            yield TextDelta(0, 1, text, (), reasoning=reasoning)
        if request.drawing:
            yield Progress(0, 1, 1)
            yield Drawn(0, PIXELS)
        yield Finished(0, "stop")


def serve(conventions=OPENAI, drawing_side=64):
    worker = Scripted(drawing_side)
    return TestClient(build_app(Service(worker, conventions=conventions))), worker


def chat(client, **fields):
    return client.post("/v1/chat/completions", json={"messages": HELLO, **fields})


def edit(client, **fields):
    files = {"image": encode_image(PIXELS, "png")}
    return client.post("/v1/images/edits", data={"prompt": "A", **fields}, files=files)


def test_a_plan_with_reasoning_is_split_in_chat_and_joined_elsewhere():
    client, _ = serve()
    message = chat(client, modalities=["image"]).json()["choices"][0]["message"]
    assert (message["reasoning"], message["content"][1]["text"]) == ("Red, round.", "An apple.")
    deltas = [each["choices"][0]["delta"] for each in events(chat(client, size="32x16", stream=True))[:-1]]
    assert "".join(delta.get("reasoning", "") for delta in deltas) == "Red, round."
    assert edit(client).json()["data"][0]["revised_prompt"] == PLAN


def test_omni_draws_unless_told_not_to_and_streams_edits_its_own_way():
    client, worker = serve(VLLM_OMNI)
    text, picture = (choice["message"]["content"] for choice in chat(client).json()["choices"])
    assert text == "An apple." and [part["type"] for part in picture] == ["image_url"]
    assert chat(client, modalities=["image"]).json()["choices"][0]["message"]["content"] == picture
    assert chat(client, modalities=["text"], height=512).is_success and worker.request.drawing is None
    *plan, image, done = events(edit(client, stream="true"))
    assert "".join(chunk["delta"] for chunk in plan if chunk["type"] == "ar_delta") == PLAN
    assert (image["object"], image["type"], image["size"], done) == (
        "image.edit.chunk",
        "image",
        "32x16",
        "[DONE]",
    )
    assert picture[0]["image_url"]["url"].endswith(image["data"][0]["b64_json"])
    assert "event: image_edit.completed" in edit(client, stream="true", partial_images=0).text


@pytest.mark.parametrize(
    "fields",
    [
        {"cfg_interval": "[0, 0.5]", "guidance_scale": "3"},
        {"cfg_interval": ["0", "0.5"], "cfg_text_scale": "3", "guidance_scale": "7", "size": ""},
        {"extra_params": '{"cfg_interval": [0, 0.5], "cfg_text_scale": 3}'},
        {"extra_params[cfg_interval][]": ["0", "0.5"], "extra_params[cfg_text_scale]": "3"},
    ],
)
def test_a_form_spells_lists_and_objects_in_several_ways(fields):
    client, worker = serve()
    edit(client, **fields).raise_for_status()
    assert (worker.request.options["cfg_interval"], worker.request.drawing.guidance_scale) == ((0, 0.5), 3)


def test_an_encoded_form_is_told_from_json_sent_under_its_type():
    client, _ = serve()
    link = url_part("image", encode_image(PIXELS, "png"))["image_url"]["url"]
    client.post("/v1/images/edits", data={"prompt": "A", "url": link}).raise_for_status()
    kind = {"content-type": "application/x-www-form-urlencoded"}
    client.post("/v1/images/generations", content='{"prompt": "A"}', headers=kind).raise_for_status()


def test_a_server_may_limit_the_pictures_of_a_prompt():
    client, worker = serve()
    worker.config = EngineConfig(limit_mm_per_prompt={"image": 0})
    assert "--limit-mm-per-prompt" in refusal(edit(client))["message"]


def test_a_model_that_cannot_draw_says_so():
    client, _ = serve(drawing_side=0)
    for reply in (edit(client), chat(client, modalities=["image"]), chat(client, height=64)):
        assert "cannot draw" in refusal(reply)["message"]
