"""Choosing parsers, and rendering prompts for templates of every ability."""

import json

import pytest

from antiphon.generation.chat_format import ChatFormat
from antiphon.generation.parsers.markup import CALLS, REASONING, Start
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.errors import InvalidRequest, LoadError
from antiphon.protocol.parts import Message, ToolCall
from antiphon.protocol.requests import ChatRequest, Tools
from antiphon.text.tokenizer import Tokenizer
from tests.tiny import CHATML

TOOLS = Tools(({"type": "function", "function": {"name": "f", "description": "<|im_end|>"}},))
LOOP = (
    Message("user", ("Hi",)),
    Message("assistant", ("",), calls=(ToolCall("1", "f", '{"a":"<|im_end|>"}'), ToolCall("2", "f", ""))),
    Message("tool", ("one",), call_id="1"),
    Message("tool", ("two",), call_id="2"),
)


@pytest.fixture
def render(tiny_llama):
    def rendered(messages=LOOP[:1], tools=None, model_type="llama", **flags):
        tokenizer = Tokenizer(tiny_llama)
        chat = ChatFormat(tokenizer, model_type, EngineConfig(**flags))
        request = ChatRequest(messages=messages, tools=tools)
        tokens, turn = chat.render(request, lambda parts: chat.text("\n".join(parts)))
        return b"".join(
            b"#" if each in tokenizer.special_ids else tokenizer.piece(each) for each in tokens
        ).decode(), turn

    return rendered


@pytest.mark.parametrize(
    ("model_type", "signs", "reasoning", "calls", "start"),
    [
        ("llama", "", None, "hermes", Start.UNDECIDED),
        ("qwen3", "</think> <tool_call>", "qwen3", "hermes", Start.UNDECIDED),
        ("qwen3_moe", "<tool_call> <parameter=", None, "qwen3_xml", Start.UNDECIDED),
        ("mimo_v2_flash", "</think> <tool_call> <parameter=", "mimo", "mimo", Start.UNDECIDED),
        ("nemotron_h", "</think> <tool_call> <parameter=", "nemotron_v3", "qwen3_xml", Start.UNDECIDED),
        ("qwen2", "</think> <｜Assistant｜>", "deepseek_r1", "hermes", Start.OPENED),
        ("gemma4", "<|channel> <|tool_call>", "gemma4", "gemma4", Start.UNDECIDED),
    ],
)
def test_parsers_are_chosen_from_the_checkpoint(render, model_type, signs, reasoning, calls, start):
    _, turn = render(model_type=model_type, chat_template=signs + CHATML)
    assert (turn.reasoning, turn.calls, turn.start) == (REASONING.get(reasoning), CALLS[calls], start)


def test_a_template_with_no_place_for_functions_gets_them_as_plain_turns(render):
    system, _, assistant, results, _ = render(LOOP, TOOLS)[0].split("#\n#")
    assert '{"name": "f", "description": "<|im_end|>"}' in system
    assert assistant == (
        'assistant\n<tool_call>\n{"name": "f", "arguments": {"a": "<|im_end|>"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    )
    assert results == (
        "user\n<tool_response>\none\n</tool_response>\n<tool_response>\ntwo\n</tool_response>"
        "\nAnswer in plain words, if you now can."
    )


def test_a_template_with_no_system_turn_gets_them_in_the_first(render):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No') }}{% endif %}" + CHATML
    assert render(tools=TOOLS, chat_template=strict)[0].startswith("#user\nYou can call")


def test_special_tokens_in_functions_and_calls_stay_text(render):
    template = "<tool_call>{{ tools[0].function.description }}{{ messages[1].tool_calls[0].function.arguments.a }}<|im_end|>"  # noqa: E501
    assert render(LOOP, TOOLS, chat_template=template)[0] == "<tool_call><|im_end|><|im_end|>#"


def test_earlier_turns_do_not_count_even_if_the_template_writes_them_anew(render):
    template = "{{ add_generation_prompt }}{# </think> #}" + CHATML
    messages = (Message("user", ("<think>",)), Message("assistant", ("Yes?",)), Message("user", ("Hi",)))
    assert render(messages, chat_template=template)[1].start is Start.UNDECIDED


@pytest.mark.parametrize("format", ["hermes", "qwen3_xml", "gemma4"])
@pytest.mark.parametrize(
    "arguments", ['{"a": "cut', '{"a": NaN}', r'["\ud800"]', "[" * 600 + "]" * 600], ids=len
)
def test_past_arguments_that_cannot_be_read_are_kept_as_text(render, format, arguments):
    messages = (Message("assistant", (), calls=(ToolCall("1", "f", arguments),)),)
    assert (arguments if format == "gemma4" else json.dumps(arguments)) in render(
        messages, tool_call_parser=format
    )[0]


def test_functions_can_be_turned_off(render):
    with pytest.raises(InvalidRequest, match="--tool-call-parser none"):
        render(tools=TOOLS, tool_call_parser="none")


def test_a_template_file_as_an_editor_saves_it(render, tmp_path):
    (path := tmp_path / "chat.jinja").write_bytes(CHATML.replace("\n", "\r\n").encode("utf-8-sig"))
    assert render(chat_template=str(path)) == render()
    for given, cause in ((str(tmp_path / "gone"), "readable file"), ("{% if %}", "line 1")):
        with pytest.raises(LoadError, match=cause):
            render(chat_template=given)


def test_content_is_a_string_unless_the_template_or_a_flag_wants_parts(render):
    parts = "{% for part in messages[0].content %}{{ part.text }}{% endfor %}"
    either = "{{ messages[0].content is string }}"
    assert render(chat_template=parts)[0] == "Hi"
    assert render(chat_template=either)[0] == "True"
    assert render(chat_template=either, chat_template_content_format="openai")[0] == "False"


@pytest.mark.parametrize("arguments", ['{"a": "cut', "[1]"])
def test_a_template_that_walks_past_arguments_always_gets_an_object(render, arguments):
    template = (
        "{% for key, value in messages[0].tool_calls[0].function.arguments | items %}"
        "<tool_call><parameter={{ key }}>{{ value }}{% endfor %}"
    )
    messages = (Message("assistant", (), calls=(ToolCall("1", "f", arguments),)),)
    assert render(messages, chat_template=template)[0].endswith(arguments)


@pytest.mark.parametrize(
    ("signs", "parser"),
    [("{# tool_calls #}", "hermes"), ("{# tools tool_calls <tool_call><arg_key> #}", "auto")],
)
def test_a_template_with_another_notation_gets_plain_turns(render, signs, parser):
    given = render(LOOP, TOOLS, chat_template=signs + CHATML, tool_call_parser=parser)
    assert given[0] == render(LOOP, TOOLS)[0]


def test_leading_system_messages_are_joined_only_if_the_template_takes_one(render):
    messages = (Message("system", ("A",)), Message("system", ("B",)), *LOOP[:1])
    refusing = "{% if messages[1].role == 'system' %}{{ raise_exception('No') }}{% endif %}" + CHATML
    dropping = "{{ (messages | selectattr('role', 'eq', 'system') | list | last).content }}"
    assert all("A\nB" in render(messages, chat_template=each)[0] for each in (refusing, dropping))
    assert render(messages)[0].count("system") == 2
