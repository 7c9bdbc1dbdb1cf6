"""The tiny Qwen3 that really thinks and calls functions, over HTTP."""

import json

import jsonschema
import pytest

from tests.api.replies import both_ways
from tests.api.served import start

SCHEMA = {
    "type": "object",
    "properties": {"sum": {"type": "integer", "minimum": 0, "maximum": 9}, "sure": {"type": "boolean"}},
    "required": ["sum", "sure"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def cases(shared):
    listed = json.loads((shared / "models/qwen3-think/golden/cases.json").read_bytes())
    return {case["name"]: case for case in listed}


@pytest.fixture(scope="module")
def thinker(shared, tmp_path_factory):
    with start(tmp_path_factory.mktemp("thinker"), shared / "models/qwen3-think/tiny") as served:
        yield served
        served.wait_until_idle()
        assert served.new_output() == ""


def test_the_parsers_are_chosen_and_logged(thinker):
    assert "Reasoning parser: qwen3. Tool call parser: hermes." in thinker.greeting


@pytest.mark.parametrize("index", range(26))
def test_golden_case(thinker, cases, index):
    case = list(cases.values())[index]
    reply = both_ways(thinker, **case["request"])
    assert (reply.prompt, reply.tokens) == (case["prompt_token_ids"], case["output_token_ids"])
    assert {key: reply.summary(key) for key in case["expect"]} == case["expect"]


def test_strict_functions_change_no_golden_reply(thinker, cases):
    for case in cases.values():
        if tools := case["request"].get("tools"):
            strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in tools]
            reply = both_ways(thinker, **case["request"] | {"tools": strict})
            assert {key: reply.summary(key) for key in case["expect"]} == case["expect"], case["name"]


@pytest.mark.parametrize("name", ["one_turn_no_tools", "thinking_off", "two_turn_no_tools"])
def test_a_schema_binds_once_reasoning_has_ended(thinker, cases, name):
    format = {"type": "json_schema", "json_schema": {"name": "sum", "schema": SCHEMA}}
    reply = both_ways(thinker, **cases[name]["request"], response_format=format)
    jsonschema.validate(json.loads(reply.content), SCHEMA)
    assert (reply.reasoning or None, reply.finish_reason) == (cases[name]["expect"]["reasoning"], "stop")
