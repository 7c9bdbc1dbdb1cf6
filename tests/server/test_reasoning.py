"""The tiny Qwen3 that really thinks and calls functions, over HTTP."""

import asyncio
import base64
import json
from typing import Literal

import agents
import jsonschema
import numpy as np
import openai
import pydantic
import pytest

from antiphon import Omni, SamplingParams
from antiphon.cli.ask import ask
from antiphon.cli.flags import build_parser
from antiphon.text.tokenizer import Tokenizer
from tests.server.replies import both_ways
from tests.server.served import read_wav, refusal

SCHEMA = {
    "type": "object",
    "properties": {"sum": {"type": "integer", "minimum": 0, "maximum": 9}, "sure": {"type": "boolean"}},
    "required": ["sum", "sure"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def cases(think_cases):
    return think_cases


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


def test_an_unsupported_schema_is_refused_before_the_stream_opens(thinker):
    schema = {"name": "list", "schema": {"type": "array", "uniqueItems": True}}
    error = refusal(thinker.chat(response_format={"type": "json_schema", "json_schema": schema}, stream=True))
    assert error["param"] == "response_format" and "uniqueItems" in error["message"]


def test_a_grammar_outranks_min_tokens_and_binds_each_choice(thinker):
    fields = {
        "structured_outputs": {"regex": "(yes|no)<think>!?"},
        "min_tokens": 30,
        "ignore_eos": True,
        "n": 3,
    }
    choices = thinker.chat(**fields, reasoning_effort="none").json()["choices"]
    assert {each["message"]["content"] for each in choices} <= {"yes<think>!", "no<think>!"}
    assert [each["finish_reason"] for each in choices] == ["stop"] * 3


def test_a_raw_prompt_takes_a_grammar_and_is_not_parsed(thinker, cases):
    def complete(**fields):
        body = {"prompt": case["prompt_token_ids"], "temperature": 0, "max_tokens": 99, **fields}
        return thinker.http.post("/v1/completions", json=body).json()["choices"][0]["text"]

    case = cases["one_turn_tools"]
    assert complete() == case["raw"]
    assert complete(structured_outputs={"choice": ["red", "green"]}) in ("red", "green")


def test_effort_turns_thinking_off_or_on_unless_the_template_argument_says_otherwise(thinker, cases):
    def reasoning(**fields):
        return both_ways(thinker, **cases["one_turn_no_tools"]["request"], **fields).reasoning

    assert reasoning(reasoning_effort="low")
    assert not reasoning(reasoning_effort="none")
    assert not reasoning(reasoning_effort="high", chat_template_kwargs={"enable_thinking": False})
    assert reasoning(think=True, reasoning_effort="none")
    assert not reasoning(think=False) and not reasoning(enable_thinking=False)
    assert reasoning(max_think_tokens=5, max_completion_tokens=8) == "Two plus three makes"


def test_reasoning_is_counted_even_if_it_is_left_out(thinker, cases):
    case = cases["one_turn_no_tools"]
    reply = both_ways(thinker, **case["request"], include_reasoning=False)
    closer = cases["thinking_off"]["prompt_token_ids"][-2]
    assert (reply.reasoning, reply.content) == ("", "The answer is 5.")
    assert reply.reasoning_tokens == case["output_token_ids"].index(closer) - 1


@pytest.mark.parametrize("budget", [0, 5])
def test_a_budget_ends_the_reasoning(thinker, cases, budget):
    request = cases["one_turn_no_tools"]["request"] | {"thinking_token_budget": budget, "max_tokens": 20}
    for fields in ({}, {"structured_outputs": {"choice": ["5"]}}):
        reply = both_ways(thinker, **request, **fields)
        assert (reply.reasoning_tokens, reply.reasoning) == (budget, "Two plus three makes" if budget else "")
    assert reply.content == "5"


@pytest.mark.parametrize("name", ["multibyte", "content_before_call", "stop_inside_held_text"])
def test_logprobs_spell_the_content(thinker, cases, name):
    reply = both_ways(thinker, **cases[name]["request"], logprobs=True)
    assert b"".join(reply.logprobs).decode() == reply.content == cases[name]["expect"]["content"]


def test_tool_choice(thinker, cases):
    def reply(name, **fields):
        return both_ways(thinker, **cases[name]["request"] | fields)

    weather = cases["parallel_calls"]["request"]["tools"]
    assert len(reply("parallel_calls", tool_choice="required").calls) == 2
    assert reply("call_ends_reasoning", tool_choice="required").calls == [
        ["get_weather", '{"city": "Dublin"}']
    ]
    one = reply("parallel_calls", parallel_tool_calls=False)
    assert (one.calls, one.finish_reason) == ([["get_weather", '{"city": "Cairo"}']], "tool_calls")
    none = reply("one_turn_tools", tool_choice="none", max_tokens=40)
    assert none.prompt == cases["one_turn_tools"]["prompt_token_ids"]
    assert not none.calls and "<tool_call>" not in none.content
    clock = {"type": "function", "function": {"name": "get_time"}}
    named = reply("thinking_off_tools", tools=[*weather, clock], tool_choice=clock)
    assert (named.calls, named.content, named.finish_reason) == ([["get_time", "{}"]], "", "tool_calls")


def test_functions_and_a_schema_together_allow_either(thinker, cases):
    format = {"type": "json_schema", "json_schema": {"name": "sum", "schema": SCHEMA}}
    called, answered = (
        both_ways(thinker, **cases[name]["request"], response_format=format)
        for name in ("one_turn_tools", "two_turn_tools_answer")
    )
    assert called.calls == [["get_weather", '{"city": "Paris"}']]
    assert answered.calls or jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(answered.content))


def test_a_call_cut_by_a_stop_is_not_reported_as_made(thinker, cases):
    reply = both_ways(thinker, **cases["thinking_off_tools"]["request"], stop="Paris")
    assert (reply.calls, reply.finish_reason) == ([["get_weather", '{"city": "']], "stop")


def test_a_continued_message_goes_on_in_its_own_state(thinker, cases):
    def continued(name, content):
        request = cases[name]["request"]
        messages = [*request["messages"], {"role": "assistant", "content": content}]
        return both_ways(
            thinker, **request | {"messages": messages, "max_tokens": 5}, continue_final_message=True
        )

    answer, thought = continued("thinking_off", "Five,"), continued("one_turn_no_tools", "<think>\nTwo plus")
    assert (answer.reasoning, answer.content) == ("", " without thinking.")
    assert thought.reasoning and not thought.content


def test_the_stock_clients_helpers(thinker, cases):
    class Sum(pydantic.BaseModel):
        total: Literal[4, 5]
        sure: bool

    chat = thinker.client.chat.completions
    parsed = chat.parse(model="gpt-5", **cases["one_turn_no_tools"]["request"], response_format=Sum)
    assert isinstance(parsed.choices[0].message.parsed, Sum)
    request = cases["parallel_calls"]["request"]
    strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in request["tools"]]
    with chat.stream(model="gpt-5", **request | {"tools": strict}) as stream:
        kinds = [event.type for event in stream]
        message = stream.get_final_completion().choices[0].message
    assert kinds.count("tool_calls.function.arguments.delta") > 4
    assert [call.function.parsed_arguments for call in message.tool_calls] == [
        {"city": "Cairo"},
        {"city": "Tokyo"},
    ]
    assert len({call.id for call in message.tool_calls}) == 2
    assert message.reasoning == "Each city needs its own call."
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Sunny"} for call in message.tool_calls]
    assert chat.create(model="gpt-5", messages=[*request["messages"], message, *results], max_tokens=1).usage


def test_a_loop_of_call_result_and_answer_through_openai_agents(thinker, cases):
    async def look_up(_, arguments):
        asked.append(json.loads(arguments))
        return "18 degrees, cloudy"

    async def run():
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(
            base_url=f"{thinker.url}/v1", api_key="unused", http_client=http
        ) as client:
            # The checkpoint knows this conversation only with its reasoning sent back.
            model = agents.OpenAIChatCompletionsModel(
                "gpt-5", client, should_replay_reasoning_content=lambda _: True
            )
            agent = agents.Agent("Forecaster", model=model, tools=[tool], model_settings=settings)
            streamed = agents.Runner.run_streamed(agent, question)
            async for _ in streamed.stream_events():
                pass
            return streamed.final_output, (await agents.Runner.run(agent, question)).final_output

    agents.set_tracing_disabled(True)
    asked, request = [], cases["one_turn_tools"]["request"]
    function, question = request["tools"][0]["function"], request["messages"][0]["content"]
    tool = agents.FunctionTool(function["name"], function["description"], function["parameters"], look_up)
    settings = agents.ModelSettings(temperature=0, max_tokens=200)
    assert asyncio.run(run()) == ("Paris is cloudy at 18 degrees.",) * 2
    assert asked == [{"city": "Paris"}] * 2


def sound_of(server, **body):
    message = (
        server.chat(**body, modalities=["text", "audio"]).raise_for_status().json()["choices"][0]["message"]
    )
    return message, read_wav(base64.b64decode(message["audio"]["data"]))


def test_a_voice_speaks_only_the_answer(thinker, cases):
    message, sound = sound_of(thinker, **cases["content_before_call"]["request"])
    assert message["audio"]["transcript"] == "Let me look up Madrid for you." and message["tool_calls"]
    np.testing.assert_array_equal(sound, read_wav(thinker.say("Let me look up Madrid for you.")))
    assert len(sound_of(thinker, **cases["one_turn_tools"]["request"])[1]) == 0
    message, sound = sound_of(thinker, **cases["one_turn_tools"]["request"], stop="get_weather")
    assert (message["content"], len(sound)) == (None, 0)


def test_a_talker_gets_only_the_answer(golden_or_built, talker):
    def write(*pieces, **fields):
        """Each is favoured until it has been written, and the penalty then ends its turn."""
        bias = {tokenizer.token_id(piece): 100 - 20 * index for index, piece in enumerate(pieces)}
        stages = [{"repetition_penalty": 100, "max_tokens": len(pieces)}, {"temperature": 0, "max_tokens": 6}]
        return sound_of(talker, logit_bias=bias, sampling_params_list=stages, **fields)

    tokenizer = Tokenizer(golden_or_built("qwen3-omni"))
    (plain, expected), (thought, sound) = write("X"), write("<think>", "Q", "</think>", "X")
    assert (plain["content"], thought["reasoning"], thought["content"]) == ("X", "Q", "X")
    np.testing.assert_allclose(sound, expected, rtol=0, atol=1e-4)
    stray, sound = write("X", "<tool_call>", "Q")
    assert stray["content"] == "X" and len(expected)
    np.testing.assert_allclose(sound, expected, rtol=0, atol=1e-4)
    clock = {"type": "function", "function": {"name": "get_time"}}
    called, sound = sound_of(talker, tools=[clock], tool_choice=clock, reasoning_effort="none")
    assert (called["tool_calls"][0]["function"], len(sound)) == (
        {"name": "get_time", "arguments": "{}"},
        0,
    )


def test_the_default_model_follows_a_schema_and_makes_a_required_call(cascade):
    function = {"type": "function", "function": {"name": "report", "parameters": SCHEMA, "strict": True}}
    [call] = cascade.chat(tools=[function], tool_choice=function).json()["choices"][0]["message"][
        "tool_calls"
    ]
    jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)
    answer = cascade.chat(structured_outputs={"choice": ["Yes", "No"]}).json()["choices"][0]["message"]
    assert answer["content"] in ("Yes", "No")


@pytest.mark.slow
def test_offline(golden_or_built, default_parts, cases):
    call, greedy = cases["content_before_call"], SamplingParams(temperature=0, max_tokens=200)
    chat = {name: call["request"][name] for name in ("messages", "tools")}
    raw = {"prompt_token_ids": call["prompt_token_ids"]}
    with Omni(golden_or_built("qwen3-think"), tts_voice="en_US-ljspeech-medium") as omni:
        outputs = omni.generate([chat, raw, raw | {"tools": chat["tools"]}], greedy, use_tqdm=False)
    parsed, spoken, unparsed, spoken_raw = (output.outputs[0] for output in outputs[:4])
    assert (parsed.reasoning, parsed.text) == (call["expect"]["reasoning"], call["expect"]["content"])
    assert parsed.tool_calls[0]["function"] == {"name": "get_weather", "arguments": '{"city": "Madrid"}'}
    assert (unparsed.text, unparsed.reasoning) == (call["raw"], None)
    np.testing.assert_array_equal(spoken.multimodal_output["audio"], spoken_raw.multimodal_output["audio"])
    assert "needs `messages`" in outputs[4].error


@pytest.mark.slow
def test_ask_prints_only_the_answer_to_standard_output(golden_or_built, capsys):
    model = str(golden_or_built("qwen3-think"))
    ask(
        build_parser().parse_args(
            ["ask", "What is two plus three?", "--model", model, "--enable-auto-tool-choice"]
        )
    )
    printed = capsys.readouterr()
    assert printed.out == "The answer is 5.\n" and "Two plus three makes five." in printed.err
