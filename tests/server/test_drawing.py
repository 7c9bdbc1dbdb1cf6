"""The tiny BAGEL over HTTP, and from the command line."""

import base64
import inspect
import io
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from PIL import Image

from antiphon.server.schemas.images import ImageBody
from tests.server.served import HELLO, checked, events, refusal, url_part, wait_until
from tests.server.test_cli import complaint, run
from tests.server.test_server import send

GENERATIONS, EDITS, CHAT = "/v1/images/generations", "/v1/images/edits", "/v1/chat/completions"
QUICK = {"size": "48x32", "num_inference_steps": 4, "seed": 1}


def opened(data):
    return Image.open(io.BytesIO(base64.b64decode(data.split(",")[-1]) if isinstance(data, str) else data))


def distance(one, other):
    assert one.size == other.size
    return np.abs(np.asarray(one, int) - np.asarray(other, int)).max()


class Golden:
    def __init__(self, folder, case):
        self.case, self.text = case, case.get("text", "")
        self.picture = Image.open(folder / case["image"]) if "image" in case else None
        self.body, self.files = case["request"], []
        for message in self.body["messages"]:
            for part in [] if isinstance(message["content"], str) else message["content"]:
                if part["type"] == "image_url":
                    self.files.append((folder / part["image_url"]["url"]).read_bytes())
                    part |= url_part("image", self.files[-1])
        content = self.body["messages"][-1]["content"]
        self.prompt = content if isinstance(content, str) else content[-1].get("text")
        self.settings = {name: self.body[name] for name in self.body.keys() - {"messages", "modalities"}}

    def check_picture(self, data):
        assert distance(opened(data), self.picture) <= 2, self.case["id"]

    def check(self, served):
        reply = served.chat(**self.body).json()
        (choice,) = reply["choices"]
        content = choice["message"]["content"]
        if self.picture:
            self.check_picture(content[0]["image_url"]["url"])
            content = "".join(part["text"] for part in content[1:])
        assert (content, choice["finish_reason"]) == (self.text, self.case.get("finish_reason", "stop"))
        assert reply["usage"]["prompt_tokens"] == len(self.case["prompt"]["ids"])


@pytest.fixture(scope="module")
def goldens(shared):
    folder = shared / "models/bagel/golden"
    cases = json.loads((folder / "cases.json").read_bytes())["cases"]
    return {case["id"]: Golden(folder, case) for case in cases if not case["id"].endswith("_native")}


def generate(served, **fields):
    return served.http.post(GENERATIONS, json={"prompt": "A cat"} | QUICK | fields)


def test_every_golden_holds_in_one_batch_and_alone(painter, goldens):
    assert len(goldens) == 18
    with ThreadPoolExecutor(len(goldens)) as pool:
        list(pool.map(lambda golden: golden.check(painter), goldens.values()))
    for golden in goldens.values():
        golden.body = golden.body | {"cache_salt": golden.case["id"]}  # So that all is computed again
        golden.check(painter)


def test_chat_gives_the_plan_and_the_picture_as_two_choices_or_one_stream(painter, goldens):
    golden = goldens["text2img_think"]
    body = {
        "messages": golden.body["messages"],
        "modalities": ["text", "image"],
        "extra_body": golden.settings,
    }
    whole = painter.chat(**body).json()
    plan, (part,) = (choice["message"]["content"] for choice in whole["choices"])
    assert plan == whole["metrics"]["think_text"] == golden.text
    golden.check_picture(part["image_url"]["url"])
    *chunks, picture, end, done = events(painter.chat(**body, stream=True))
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == plan
    assert {chunk["modality"] for chunk in chunks} == {"text"} and picture["modality"] == "image"
    golden.check_picture(picture["choices"][0]["delta"]["content"][0]["image_url"]["url"])
    assert (end["choices"][0]["finish_reason"], done) == ("stop", "[DONE]")


@pytest.mark.parametrize(("name", "family"), [("text2img_think", "generation"), ("img2img_think", "edit")])
def test_the_stock_client_draws_and_edits(painter, goldens, name, family):
    golden, images = goldens[name], painter.client.images
    method, files = (images.edit, {"image": golden.files}) if golden.files else (images.generate, {})
    ask = {"model": "gpt-image-1", "prompt": golden.prompt, **files}
    whole = checked(method(**ask, extra_body={"extra_params": golden.settings}))
    golden.check_picture(whole.data[0].b64_json)
    assert whole.data[0].revised_prompt == whole.cot_output == golden.text
    assert whole.size == "{}x{}".format(*golden.picture.size)
    assert whole.usage.output_tokens_details.image_tokens == np.prod(golden.picture.size) // 256
    blocks = golden.case["prompt"]["blocks"]
    assert whole.usage.input_tokens_details.image_tokens == sum(
        each["end"] - each["start"] for each in blocks
    )

    *plan, first, second, last = method(**ask, extra_body=golden.settings, stream=True, partial_images=2)
    assert {event.type for event in plan} == {f"image_{family}.plan.delta"}
    assert "".join(event.delta for event in plan) == golden.text
    assert [checked(event).partial_image_index for event in (first, second)] == [0, 1]
    assert checked(last).type == f"image_{family}.completed"
    golden.check_picture(last.b64_json)
    assert opened(first.b64_json).size == golden.picture.size and first.b64_json != last.b64_json


def test_a_second_edit_of_a_picture_reuses_its_blocks(painter, picture_png):
    fields = {"size": "32x32", "extra_body": {"num_inference_steps": 2, "cache_salt": "twice"}}
    first = painter.client.images.edit(image=picture_png, prompt="Add a cat.", **fields)
    link = url_part("image", picture_png)["image_url"]["url"]
    second = painter.client.images.edit(images=[{"image_url": link}], prompt="Make it blue.", **fields)
    assert first.usage.input_tokens_details.cached_tokens == 0
    details = second.usage.input_tokens_details
    assert details.cached_tokens >= details.image_tokens > 200


def test_each_of_several_pictures_has_the_next_seed(painter):
    pair = [opened(each["b64_json"]) for each in generate(painter, n=2, size="50x47").json()["data"]]
    assert pair[0].size == (48, 32) and distance(*pair) > 50
    stages = [{}, {"seed": 2, "width": 48, "height": 32, "num_inference_steps": 4}]
    said = [{"role": "user", "content": "A cat"}]
    (choice,) = painter.chat(said, modalities=["image"], sampling_params_list=stages).json()["choices"]
    assert distance(opened(choice["message"]["content"][0]["image_url"]["url"]), pair[1]) <= 2
    with zipfile.ZipFile(io.BytesIO(generate(painter, n=2, response_format="file").content)) as archive:
        assert distance(opened(archive.read("image_1.png")), pair[1]) <= 2


@pytest.mark.parametrize(("name", "format"), [("jpg", "JPEG"), ("webp", "WEBP")])
def test_formats_and_compression(painter, name, format):
    fine = generate(painter, output_format=name, response_format="file")
    link = generate(painter, output_format=name, output_compression=10, response_format="url").json()["data"]
    assert link[0]["url"].startswith(f"data:{fine.headers['content-type']};base64,")
    assert opened(fine.content).format == opened(link[0]["url"]).format == format
    assert len(link[0]["url"]) < len(fine.content)


def test_a_plan_is_sampled_only_when_asked(painter):
    def plan(**fields):
        return generate(painter, think=True, max_think_tokens=8, min_tokens=8, **fields).json()["cot_output"]

    assert plan() == plan(do_sample=False, text_temperature=2) != plan(do_sample=True, text_temperature=2)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"size": "big"}, "size"),
        ({"size": "272x64"}, "size"),
        ({"size": "64x8"}, "size"),
        ({"size": "64x64", "width": 32}, "size"),
        ({"num_inference_steps": 1}, "num_inference_steps"),
        ({"num_inference_steps": 201}, "num_inference_steps"),
        ({"n": 11}, "n"),
        ({"mask": "data:,"}, "mask"),
        ({"extra_params": {"cfg_interval": [1, 0]}}, "cfg_interval"),
        ({"extra_params": "fast"}, "extra_params"),
        ({"cfg_renorm_type": "local"}, "cfg_renorm_type"),
        ({"output_format": "gif"}, "output_format"),
        ({"background": "transparent"}, "background"),
        ({"partial_images": 1}, "partial_images"),
    ],
)
def test_a_refusal_names_its_field_on_every_route(painter, picture_png, fields, param):
    fields = QUICK | fields
    form = {name: each if isinstance(each, str) else json.dumps(each) for name, each in fields.items()}
    edit = painter.http.post(EDITS, data=form | {"prompt": "A cat"}, files={"image": picture_png})
    for reply in (generate(painter, **fields), painter.chat(modalities=["image"], **fields), edit):
        assert (error := refusal(reply))["param"] == param and param in error["message"]


def test_an_edit_needs_a_picture_and_takes_no_mask(painter, picture_png):
    file = picture_png
    for fields, param in [
        ({}, "image"),
        ({"image": b"text"}, "image"),
        ({"image": file, "mask": file}, "mask"),
    ]:
        with pytest.raises(openai.BadRequestError) as caught:
            painter.client.images.edit(prompt="A cat", **fields)
        assert caught.value.param == param
    assert refusal(generate(painter, image="data:,"))["param"] == "image"
    assert refusal(generate(painter, prompt=" "))["param"] == "prompt"
    assert refusal(generate(painter, size=None, height=-16))["param"] == "height"


def test_every_parameter_of_the_sdk_is_accounted_for(painter):
    labels = {"user", "safety_identifier", "moderation", "timeout"}  # They ask for nothing in the answer.
    for method in (painter.client.images.generate, painter.client.images.edit):
        names = {name for name in inspect.signature(method).parameters if not name.startswith("extra_")}
        assert not names - labels - ImageBody.model_fields.keys() - ImageBody.unsupported.keys()


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_stops_drawing(painter, stream):
    long = {"prompt": "A cat", "messages": HELLO, "modalities": ["image"], "num_inference_steps": 200, "n": 4}
    finished = painter.metrics()["vllm:e2e_request_latency_seconds_count"]
    for path in (GENERATIONS, CHAT):
        with send(painter, path, long | {"stream": stream}):
            wait_until(lambda: painter.metrics()["vllm:kv_cache_usage_perc"])
        painter.wait_until_idle()
    assert painter.metrics()["vllm:e2e_request_latency_seconds_count"] == finished


def test_ask_refuses_a_step_count_before_loading(tmp_path):
    flags = "--model", tmp_path, "--draw", tmp_path / "cat.png", "--steps", 201
    assert "num_inference_steps" in complaint("ask", "A cat", *flags)


@pytest.mark.slow
def test_ask_plans_and_edits(shared, goldens, tmp_path):
    golden, given, made = goldens["img2img_think"], tmp_path / "in.png", tmp_path / "out.PNG"
    given.write_bytes(golden.files[0])
    flags = f"--think --steps 8 --seed {golden.settings['seed']} --dtype float32".split()
    model = shared / "models/bagel/tiny"
    result = run("ask", golden.prompt, "--model", model, "--image", given, "--draw", made, *flags)
    assert golden.text in result.stderr and "7/7" in result.stderr
    golden.check_picture(made.read_bytes())
