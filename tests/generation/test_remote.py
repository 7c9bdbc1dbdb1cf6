"""Another server's LLM as a Generate: what it is sent, what is made of its streams, and the start."""

import json
import socket
from dataclasses import replace

import numpy as np
import pytest

from antiphon.protocol.errors import LoadError
from antiphon.protocol.events import Started, TextDelta
from antiphon.protocol.parts import Message, Picture, ToolCall
from antiphon.protocol.requests import ChatRequest, CompletionRequest, Grammar, Tools
from antiphon.protocol.sampling import SamplingParams
from antiphon.worker import loading
from tests.models.served import Served, chat
from tests.upstream import BREAK, STALL, Upstream, chunk, saying, usage

ALONE = {"asr_model": "none", "vision_model": "none", "tts_model": "none"}
KEY = "sk-secret-1234"
WEATHER, TIME = ({"type": "function", "function": {"name": name}} for name in ("weather", "time"))
PICTURE = Picture(np.zeros((8, 8, 3), np.uint8))


def behind(upstream, **flags):
    return Served(**{"text_model_url": upstream.url, "kernels": "torch"} | ALONE | flags)


@pytest.fixture
def pair(monkeypatch):
    monkeypatch.setenv("ANTIPHON_TEXT_MODEL_KEY", KEY + "\n")
    with Upstream() as upstream, behind(upstream, text_model_timeout=1) as served:
        yield upstream, served
        assert upstream.keys == {f"Bearer {KEY}"}


def reasoning(reply):
    return "".join(each.reasoning for each in reply.only(TextDelta))


def calls(reply):
    return [(call.index, call.name, call.arguments) for each in reply.only(TextDelta) for call in each.calls]


def piece(index=None, id=None, **function):
    return chunk(tool_calls=[{"function": function} | ({} if index is None else {"index": index, "id": id})])


def test_a_request_passes_through_and_only_what_it_asks(pair):
    upstream, served = pair
    messages = (
        Message("system", ("Be brief.",)),
        Message("assistant", (), calls=(ToolCall("a", "weather", "{}"),)),
        Message("tool", ("Sunny",), "weather", call_id="a"),
    )
    sampling = SamplingParams(temperature=0, top_k=5, stop="!", seed=7, n=2, max_tokens=9)
    schema = Grammar("json", {"type": "array"}, "response_format", is_strict=True)
    tools = Tools((WEATHER, TIME), "required", "time", parallel=False)
    served.one(ChatRequest(messages=messages, sampling=sampling, tools=tools, grammar=schema))
    first, second = upstream.bodies[-2:]
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    named = {"name": "answer", "schema": {"type": "array"}, "strict": True}
    assert second == first | {"seed": 8} and first == {
        "model": "big",
        "stream": True,
        "stream_options": {"include_usage": True},
        "temperature": 0,
        "top_k": 5,
        "stop": ["!"],
        "seed": 7,
        "max_tokens": 9,
        "tools": [TIME],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "response_format": {"type": "json_schema", "json_schema": named},
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "Sunny", "tool_call_id": "a"},
        ],
    }
    upstream.scripts.append([{"choices": [{"text": " two", "finish_reason": "length"}]}])
    assert served.one(CompletionRequest(prompt="One")).text == " two"


@pytest.mark.parametrize(
    ("engine", "switch"),
    [
        ("llamacpp", {"chat_template_kwargs": {"enable_thinking": False}}),
        ("library", {"reasoning_effort": "none"}),
    ],
)
def test_each_server_is_asked_in_its_own_words(engine, switch):
    with Upstream(engine=engine) as upstream, behind(upstream) as served:
        served.one(replace(chat("Hi"), template_arguments={"enable_thinking": False}))
        assert switch.items() <= upstream.bodies[-1].items()
        [refused] = served.all(
            [replace(chat("Hi"), grammar=Grammar("regex", "a+", "structured_outputs.regex"))]
        )
        assert (refused.status, refused.param) == (400, "structured_outputs.regex")


@pytest.mark.parametrize(
    "script",
    [
        [chunk(reasoning="Hm."), *saying("Yes\u2028", "é.")],
        [chunk(content=None, reasoning_content="Hm."), *saying("Yes\u2028é.")],
        saying("<th", "ink>\nHm", ".\n</thi", "nk>\n\nYes", "\u2028é."),
        [
            b': ping\n\ndata:{"choices": [{"delta": {"content": "<think>Hm.</think>Yes\xe2\x80',
            b'\xa8"}}]}\n\n',
            *saying("é."),
        ],
    ],
)
def test_reasoning_is_kept_apart_however_it_comes(pair, script):
    pair[0].scripts.append(script)
    reply = pair[1].one(chat("Hi"))
    assert (reasoning(reply), reply.text, reply[-1].reason) == ("Hm.", "Yes\u2028é.", "stop")


def test_a_template_that_opens_the_thought_is_noticed_at_the_start():
    def thinking(body):
        if body.get("chat_template_kwargs"):
            return saying("Quick.")
        return (
            saying("Well, so", finish="length")
            if body.get("max_tokens") == 16
            else saying("Hm.", "</think>Yes.")
        )

    with Upstream(usual=thinking) as upstream, behind(upstream) as served:
        reply = served.one(chat("Hi"))
        assert (reasoning(reply), reply.text) == ("Hm.", "Yes.")
        assert served.one(replace(chat("Hi"), reasoning_effort="none")).text == "Quick."


@pytest.mark.parametrize(
    "pieces",
    [
        [
            piece(0, "a", name="weather"),
            piece(0, arguments='{"at"'),
            piece(0, arguments=": 1}"),
            piece(1, "b", name="time"),
        ],
        [piece(0, "a", name="weather", arguments='{"at": 1}'), piece(0, "b", name="time", arguments="{}")],
        [piece(name="weather", arguments={"at": 1}), piece(name="time", arguments="")],
        [
            piece(0, "a", name="weather"),
            piece(1, "b", name="time"),
            piece(0, "a", name="weather", arguments='{"at": 1}'),
        ],
    ],
    ids=["in pieces", "whole, under one index", "with no index", "mixed"],
)
def test_tool_calls_are_the_same_in_every_shape(pair, pieces):
    pair[0].scripts.append(
        [*pieces, chunk("stop"), usage(30, 12, prompt_tokens_details={"cached_tokens": 8})]
    )
    reply = pair[1].one(chat("Hi"))
    assert calls(reply) == [(0, "weather", '{"at": 1}'), (1, "time", "{}")]
    end = reply[-1]
    assert (end.reason, end.unseen_prompt_tokens, end.unseen_tokens, end.cached_tokens) == (
        "tool_calls",
        30,
        11,
        8,
    )


@pytest.mark.parametrize(
    ("script", "status", "cause"),
    [
        ((401, {"error": {"message": f"Wrong key {KEY[:9]}"}}), 502, "check ANTIPHON_TEXT_MODEL_KEY"),
        ((429, {"error": {"message": "Slow down"}}), 429, "429: Slow down"),
        ((500, {"error": f"Out of memory for {KEY}"}), 502, "500: Out of memory"),
        ((307, "Elsewhere"), 502, "307"),
        ((400, [{"error": {"message": "Bad role"}}]), 400, "400: Bad role"),
        ((400, {"error": {"message": "It exceeds the available context size"}}), 400, "context size"),
        ([chunk(content="A"), {"error": {"message": "Engine died"}}], 502, "Engine died"),
        ([chunk(content="A"), BREAK], 502, "before the answer was finished"),
        ([chunk(content="A"), b"data: {broken\n\n"], 502, "not JSON"),
        ([{"choices": [{"delta": {"content": 5}}]}], 502, "OpenAI's shape"),
        ([chunk(content="A"), STALL], 502, "stalled for 1 seconds"),
    ],
)
def test_a_failure_ends_one_answer_with_its_cause(pair, script, status, cause):
    upstream, served = pair
    upstream.scripts.append(script)
    [error] = served.all([chat("Hi")])
    assert error.status == status and cause in error.message and "secret" not in error.message
    assert (error.code == "context_length_exceeded") == ("context" in cause)
    assert served.one(chat("Hi")).text == "OK."


def test_a_hang_up_closes_the_stream_and_a_server_that_has_gone_is_named():
    with Upstream() as upstream, behind(upstream) as served:
        upstream.scripts.append([chunk(content="A"), STALL])
        served.all([chat("Hi")], hang_up_after=Started)
        assert upstream.hung_up.wait(30)
        upstream.__exit__()
        assert "could not be reached" in served.all([chat("Hi")])[0].message


@pytest.mark.parametrize("sees", [True, False, "drops"])
def test_our_vision_model_is_loaded_only_if_the_other_cannot_see(sees, tiny_llama, monkeypatch):
    asked, find = [], loading.find
    monkeypatch.setattr(loading, "find", lambda name, *_: asked.append(name) or find("/", *_))
    with Upstream(sees=sees) as upstream:
        if sees is True:
            with behind(upstream, vision_model=None) as served:
                served.one(chat(PICTURE, "What?"))
            assert [each["type"] for each in upstream.bodies[-1]["messages"][0]["content"]] == [
                "image_url",
                "text",
            ]
        else:
            with behind(upstream) as served:
                assert "cannot see" in served.all([chat(PICTURE)])[0].message
            with pytest.raises(LoadError):  # Where it would have been found
                behind(upstream, vision_model=None)
    assert bool(asked) == (sees is not True)


def test_a_name_is_optional_with_one_model_and_checked_at_the_start():
    with Upstream(("a:latest", "b")) as upstream:
        with behind(upstream, text_model="a"):
            assert upstream.bodies[-1]["model"] == "a:latest"
        for flags, complaint in [
            ({}, "needs --text-model: it lists a:latest, b"),
            ({"text_model": "c"}, "has no model c: it lists a:latest, b"),
            ({"text_model": "b", "text_model_url": upstream.url[:-3]}, "404.* usually ends in /v1"),
            ({"text_model_url": "localhost:11434"}, "must look like"),
            ({"text_model_url": "http://me:secret@127.0.0.1/v1"}, "must hold no password"),
        ]:
            with pytest.raises(LoadError, match=complaint):
                behind(upstream, **flags)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        with pytest.raises(LoadError, match=f"{url} does not work.* could not be reached"):
            behind(upstream, text_model_url=f"{url}?key=secret")


def test_the_newer_name_for_the_limit_is_used_where_the_older_is_refused():
    def strict(body):
        return "max_tokens" in body and (400, {"error": {"message": "Use 'max_completion_tokens' instead."}})

    with Upstream(usual=strict) as upstream, behind(upstream) as served:
        served.one(chat("Hi", max_tokens=5))
        assert upstream.bodies[-1]["max_completion_tokens"] == 5


@pytest.mark.parametrize(
    "name", ["http://127.0.0.1:1/v1", "localhost:11434", "a.gguf", "some/Model-GGUF:Q4_0"]
)
@pytest.mark.parametrize("flag", ["model", "text_model"])
def test_a_url_or_a_gguf_file_is_shown_the_right_line(name, flag):
    with pytest.raises(LoadError, match=r"antiphon serve .*--text-model-url"):
        Served(**ALONE | {flag: name})


def sent(upstream):
    return [(each["role"], each["content"]) for each in upstream.bodies[-1]["messages"]]


def conversation(*turns):
    return ChatRequest(messages=tuple(Message(role, (text,)) for role, text in turns))


def test_each_call_is_followed_by_its_result_and_has_an_object_for_arguments(pair):
    upstream, served = pair
    made = Message(
        "assistant", (), calls=(ToolCall("a", "weather", '{"city": "Os'), ToolCall("b", "time", ""))
    )
    messages = made, Message("user", ("Well?",)), Message("tool", ("Noon",), call_id="b")
    served.one(ChatRequest(messages=messages))
    assert sent(upstream)[1:] == [("tool", "No result yet."), ("tool", "Noon"), ("user", "Well?")]
    written = [each["function"]["arguments"] for each in upstream.bodies[-1]["messages"][0]["tool_calls"]]
    assert [*map(json.loads, written)] == [{"arguments": '{"city": "Os'}, {}]


@pytest.mark.parametrize("is_strict", [True, False])
def test_roles_take_turns_only_for_a_template_that_insists(is_strict):
    def template(body):
        roles = [each["role"] for each in body["messages"]]
        return (
            is_strict and ("system" in roles[1:] or "user" not in roles) and (500, {"error": "No user query"})
        )

    turns = [("system", "A"), ("system", "B"), ("assistant", "Hello"), ("user", "Hi"), ("system", "C")]
    mended = [("system", "A\nB"), ("user", "…"), ("assistant", "Hello"), ("user", "Hi\nC")]
    with Upstream(usual=template) as upstream, behind(upstream) as served:
        served.one(conversation(*turns))
        assert sent(upstream) == (mended if is_strict else turns)


@pytest.mark.parametrize(
    ("engine", "last"), [("llamacpp", "user"), ("library", "user"), ("vllm", "assistant")]
)
def test_a_second_answer_in_a_row_does_not_continue_the_first(engine, last):
    request = conversation(("user", "Hi"), ("assistant", "Hello"))
    with Upstream(engine=engine) as upstream, behind(upstream) as served:
        served.one(request)
        assert sent(upstream)[-1][0] == last
        served.one(replace(request, add_generation_prompt=False, continue_final_message=True))
        assert sent(upstream)[-1][0] == "assistant"


def test_functions_go_in_the_prompt_where_llama_cpp_would_drop_them():
    with Upstream(engine="llamacpp") as upstream, behind(upstream) as served:
        upstream.scripts.append(
            saying("Ok.", "<tool_", 'call>{"name": "weather", "argum', 'ents": {"a": 1}}</tool_call>')
        )
        reply = served.one(replace(chat("Hi"), tools=Tools((WEATHER,))))
        assert (reply.text, calls(reply)) == ("Ok.", [(0, "weather", '{"a": 1}')])
        assert "tools" not in upstream.bodies[-1] and '"weather"' in sent(upstream)[0][1]
        [refused] = served.all([replace(chat("Hi"), tools=Tools((WEATHER,), "required"))])
        assert (refused.status, refused.param) == (400, "tool_choice")
