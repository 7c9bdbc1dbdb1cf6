"""The Responses API, checked against the stock client's own types."""

import asyncio
import base64
import io
import json
from types import SimpleNamespace

import agents
import httpx
import numpy as np
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from PIL import Image

from antiphon.protocol.errors import NotFound, Unavailable
from antiphon.protocol.events import Started, TextDelta
from antiphon.protocol.info import ModelInfo
from antiphon.protocol.parts import Message, Picture
from antiphon.server.app import build_app
from antiphon.server.routes.responses.store import Store
from antiphon.server.service import Service
from antiphon.server.stores.tenants import Shelves
from tests.server.served import checked, refusal, url_part

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
PARIS = "What is the weather in Paris?"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "get_weather", "description": "Weather in a city", "parameters": CITY}
GREEDY = {"temperature": 0, "max_output_tokens": 200}


def post(served, **body):
    return served.http.post("/v1/responses", json=body)


def create(served, **body):
    return checked(served.client.responses.create(**GREEDY | body))


def read_stream(text):
    """The events, each valid, numbered and named."""
    events = []
    for number, block in enumerate(text.strip().split("\n\n")):
        name, data = block.split("\n")
        events.append(EVENT.validate_json(data.removeprefix("data: ")))
        assert (name, events[-1].sequence_number) == (f"event: {events[-1].type}", number)
    return events


def written(item):
    return item.arguments if item.type == "function_call" else item.content[0].text


def streamed(served, **body):
    """The last event's response, after checking that the events before it add up to that."""
    created, _, *events, last = read_stream(post(served, stream=True, **body).raise_for_status().text)
    assert (created.type, created.response.output) == ("response.created", [])
    assert last.type == f"response.{last.response.status}"
    for index, item in enumerate(last.response.output):
        added, *middle, done = (event for event in events if event.output_index == index)
        assert (added.item.id, added.item.status, done.item) == (item.id, "in_progress", item)
        assert {event.item_id for event in middle} == {item.id}
        assert "".join(getattr(event, "delta", "") for event in middle) == written(item)
    assert [event.output_index for event in events] == sorted(event.output_index for event in events)
    return last.response


def summary(response):
    return [(item.type, item.status, written(item)) for item in response.output]


def as_items(message):
    if message["role"] == "tool":
        yield {
            "type": "function_call_output",
            "call_id": message["tool_call_id"],
            "output": message["content"],
        }
        return
    if thought := message.get("reasoning") or message.get("reasoning_content"):
        yield {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thought}]}
    if message["content"]:
        yield {"role": message["role"], "content": message["content"]}
    for call in message.get("tool_calls", ()):
        yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def result_of(response):
    call_id = response.output[-1].call_id
    return {"type": "function_call_output", "call_id": call_id, "output": "18 degrees, cloudy"}


@pytest.fixture(scope="module")
def goldens(think_cases):
    return think_cases


def test_every_golden_holds_streamed_and_whole(thinker, goldens):
    for name, case in goldens.items():
        body, expect = dict(case["request"]), case["expect"]
        body["input"] = [item for message in body.pop("messages") for item in as_items(message)]
        body["tools"] = [{"type": "function", **tool["function"]} for tool in body.get("tools", ())]
        body["max_output_tokens"] = body.pop("max_tokens")
        if body.pop("chat_template_kwargs", None):
            body["reasoning"] = {"effort": "none"}
        whole = Response.model_validate(post(thinker, **body).json())
        assert summary(whole) == summary(streamed(thinker, **body)), name

        calls = [item for item in whole.output if item.type == "function_call"]
        thoughts = "".join(written(item) for item in whole.output if item.type == "reasoning")
        assert thoughts.strip() == (expect["reasoning"] or ""), name
        assert bool(whole.usage.output_tokens_details.reasoning_tokens) == bool(thoughts), name
        assert whole.usage.input_tokens == len(case["prompt_token_ids"]), name
        assert whole.usage.output_tokens == len(case["output_token_ids"]) or "stop" in body, name
        if "content" in expect:
            assert whole.output_text.strip() == (expect["content"] or ""), name
            made = [{"name": call.name, "arguments": json.loads(call.arguments)} for call in calls]
            assert made == expect["tool_calls"], name
        if expect["finish_reason"] == "length":
            assert (whole.status, whole.output[-1].status) == ("incomplete", "incomplete"), name
            assert whole.incomplete_details.reason == "max_output_tokens"
        else:
            assert whole.status == "completed", name


def test_every_way_of_going_on_gives_the_same_prompt(thinker, goldens):
    first = create(thinker, input=PARIS, tools=[WEATHER], include=["reasoning.encrypted_content"])
    question, result = {"role": "user", "content": PARIS}, result_of(first)
    thought, call = first.output
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    for way in (
        {"input": [question, *first.output, result]},
        {"input": [question, sealed, call, result]},
        {"input": [question, {"type": "item_reference", "id": thought.id}, {"id": call.id}, result]},
        {"input": [result], "previous_response_id": first.id},
    ):
        second = create(thinker, tools=[WEATHER], **way)
        assert second.output_text == "Paris is cloudy at 18 degrees."
        assert second.usage.input_tokens == len(goldens["two_turn_tools_answer"]["prompt_token_ids"])
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens
    assert refusal(post(thinker, input=[{"id": call.id}] * 2))["param"] == "input.1.id"


def test_stored_responses_are_read_chained_and_deleted(tiny):
    short, responses = {"max_output_tokens": 3}, tiny.client.responses
    first = create(tiny, input="One", instructions="Be brief.", metadata={"a": "b"}, **short)
    assert checked(responses.retrieve(first.id)) == first
    assert (first.instructions, first.metadata, first.model) == ("Be brief.", {"a": "b"}, "tiny")
    second = streamed(tiny, input="Two", previous_response_id=first.id, **GREEDY | short)
    responses.delete(first.id)

    third = create(tiny, input="Three", previous_response_id=second.id, store=False, **short)
    texts = ["One", first.output_text, "Two", second.output_text, "Three"]  # Instructions are not inherited.
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    chat = tiny.chat(messages, temperature=0, max_tokens=3).json()
    assert third.output_text == chat["choices"][0]["message"]["content"]
    assert third.usage.input_tokens == chat["usage"]["prompt_tokens"]
    for gone in (first.id, third.id):
        refusal(tiny.http.get(f"/v1/responses/{gone}"), 404)
        refusal(tiny.http.delete(f"/v1/responses/{gone}"), 404)
        assert (
            refusal(post(tiny, input="x", previous_response_id=gone), 404)["param"] == "previous_response_id"
        )


def test_the_store_counts_media_once_and_drops_the_least_recently_used():
    def picture(megabytes):
        return (Message("user", (Picture(np.zeros((megabytes, 333_333, 3), np.uint8)),)),)

    store, common = Shelves(Store, 3_500_000).current(), picture(2)
    for name, messages in {"a": common, "b": picture(1), "c": common, "d": picture(4)}.items():
        store.add({"id": name, "output": [{"id": f"item_{name}"}]}, messages)
    assert 3_000_000 < store.size < 3_100_000
    store.get("a")
    store.add({"id": "e", "output": []}, picture(1))
    for find, name in ((store.get, "b"), (store.item, "item_b"), (store.get, "d")):
        with pytest.raises(NotFound):
            find(name)
    for name in "ace":
        store.delete(name)
    assert store.size == 0


class Verdict(pydantic.BaseModel):
    is_sunny: bool


def test_the_parse_and_stream_helpers(thinker):
    ask = {"model": "gpt-5", "input": "What is two plus three?", "text_format": Verdict, **GREEDY}
    parsed = thinker.client.responses.parse(**ask)
    assert isinstance(parsed.output_parsed, Verdict)
    assert written(parsed.output[0]).startswith("Two plus three")
    with thinker.client.responses.stream(**ask) as stream:
        assert stream.get_final_response().output_parsed == parsed.output_parsed


def test_tool_choice(thinker):
    clock = {
        "type": "function",
        "name": "get_time",
        "strict": True,
        "parameters": {"type": "object", "additionalProperties": False},
    }
    named = {"type": "function", "name": "get_time"}

    def called(question, **fields):
        output = create(thinker, input=question, **fields).output
        return [item.name for item in output if item.type == "function_call"]

    assert called(PARIS, tools=[WEATHER], tool_choice="none") == []
    assert called("Check both Cairo and Tokyo.", tools=[WEATHER], parallel_tool_calls=False) == [
        "get_weather"
    ]
    forced = {"tools": [WEATHER, clock], "reasoning": {"effort": "none"}, "parallel_tool_calls": False}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        assert called(PARIS, tool_choice=choice, **forced) == ["get_time"]


@pytest.mark.parametrize("streams", [False, True])
def test_an_agent_calls_a_function_and_answers(thinker, streams):
    cities = []

    async def weather(_, arguments):
        cities.append(json.loads(arguments)["city"])
        return "18 degrees, cloudy"

    async def run():
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(
            base_url=f"{thinker.url}/v1", api_key="unused", http_client=http
        ) as client:
            tool = agents.FunctionTool(
                "get_weather", "Weather in a city", CITY, weather, strict_json_schema=False
            )
            agent = agents.Agent("Forecaster", tools=[tool])
            agent.model_settings.reasoning.effort = (
                "low"  # The model has learnt this exchange with thinking on.
            )
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
            if not streams:
                return await agents.Runner.run(agent, PARIS, run_config=config)
            result = agents.Runner.run_streamed(agent, PARIS, run_config=config)
            async for _ in result.stream_events():
                pass
            return result

    agents.set_tracing_disabled(True)
    assert asyncio.run(run()).final_output == "Paris is cloudy at 18 degrees."
    assert cities == ["Paris"]


def test_a_picture_is_seen_and_kept_for_the_next_turn(cascade):
    file = io.BytesIO()
    Image.new("RGB", (64, 64), "red").save(file, "PNG")
    url = url_part("image", file.getvalue())["image_url"]["url"]
    parts = [
        {"type": "input_image", "image_url": url},
        {"type": "input_text", "text": "What colour is this?"},
    ]
    first = create(cascade, input=[{"role": "user", "content": parts}], max_output_tokens=12)
    assert "red" in first.output_text.lower()
    second = create(cascade, input="Again?", previous_response_id=first.id, max_output_tokens=1)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 1

    too_many = [{"role": "user", "content": parts[:1] * 32}]
    assert "33 pictures" in refusal(post(cascade, input=too_many, previous_response_id=first.id))["message"]


def test_a_recording_is_heard(cascade):
    sound = {
        "data": base64.b64encode(cascade.say("What is the capital of France?")).decode(),
        "format": "wav",
    }
    question = {"role": "user", "content": [{"type": "input_audio", "input_audio": sound}]}
    assert "Paris" in create(cascade, input=[question], max_output_tokens=12).output_text


def test_logprobs_spell_the_answer_alone(thinker):
    response = streamed(thinker, input="Greet me in Chinese, with emoji.", top_logprobs=2, **GREEDY)
    entries = response.output[-1].content[0].logprobs
    assert b"".join(bytes(entry.bytes) for entry in entries).decode().strip() == response.output_text
    assert {len(entry.top_logprobs) for entry in entries} == {2}


def user(*parts):
    return {"input": [{"role": "user", "content": list(parts)}]}


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": []}, "input"),
        ({"input": "x" * 3_000_000}, "input"),
        ({"input": [{"role": "user", "content": ""}] * 5000}, "input"),
        ({"input": [3]}, "input.0"),
        ({"input": [{"role": "robot", "content": "x"}]}, "input.0.role"),
        ({"input": [{"type": "web_search_call", "id": "x"}]}, "input.0.type"),
        ({"input": [{"type": "function_call_output", "call_id": "x", "output": ""}]}, "input.0.call_id"),
        (user({"type": "input_text"}), "input.0.content.0"),
        (user({"type": "input_file", "file_data": "x"}), "input.0.content.0.type"),
        (user({"type": "input_image", "file_id": "x"}), "input.0.content.0.file_id"),
        (user({"type": "input_image", "image_url": "data:,"}), "input.0.content.0"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"tools": [{"type": "function"}]}, "tools.0.name"),
        ({"tools": [WEATHER | {"defer_loading": True}]}, "tools.0.defer_loading"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
        (
            {"tools": [WEATHER], "tool_choice": {"type": "allowed_tools", "tools": [{"name": "x"}]}},
            "tool_choice",
        ),
        ({"text": {"format": {"type": "json_schema", "name": "x"}}}, "text.format"),
        ({"text": {"format": {"type": "json_schema", "name": "x", "schema": {"type": "x"}}}}, "text.format"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"reasoning": {"effort": "huge"}}, "reasoning.effort"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"truncation": "auto"}, "truncation"),
        ({"n": 2}, "n"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field(tiny, body, param):
    assert refusal(post(tiny, **{"input": "Hello", "stream": True} | body))["param"] == param


def test_a_failure_under_way_ends_the_stream_and_is_a_status_when_whole():
    async def run(request, conversation):
        yield Started((1, 2))
        yield TextDelta(0, 5, "Hal", ())
        raise Unavailable("The worker stopped.")

    worker = SimpleNamespace(run=run, placements=[], info=ModelInfo("lost", 64, False, None, ()))

    async def ask(**fields):
        transport = httpx.ASGITransport(build_app(Service(worker)))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
            return await http.post("/v1/responses", json={"input": "Hello", **fields})

    refusal(asyncio.run(ask()), 503)
    *_, error, failed = read_stream(asyncio.run(ask(stream=True)).text)
    assert (error.type, error.message) == ("error", "The worker stopped.")
    assert (failed.response.status, failed.response.error.message) == ("failed", error.message)
    assert summary(failed.response) == [("message", "incomplete", "Hal")]


def test_a_hang_up_stops_the_work_and_stores_nothing(tiny):
    with tiny.client.responses.create(input="Hello", stream=True, extra_body={"ignore_eos": True}) as stream:
        response_id = next(stream).response.id
    tiny.wait_until_idle()
    refusal(tiny.http.get(f"/v1/responses/{response_id}"), 404)
