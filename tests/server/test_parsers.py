"""Each family's markup over HTTP, on any turn, whatever the prompt holds."""

import itertools
import json
from dataclasses import dataclass

import pytest

from tests.parrot import Parrot
from tests.server.replies import both_ways
from tests.server.served import start

TEMPLATE = """{% if tools %}<|im_start|>system
{{ tools | tojson }} Call like this: CALL<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}OPEN{{ m.reasoning_content }}CLOSE{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}
{%- for key, value in call.function.arguments | items %}[{{ key }}={{ value }}]
{%- endfor %}{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}OPENCLOSE{% else %}PREFIX{% endif %}{% endif %}"""
PARAMETERS = {"type": "object", "properties": {"days": {"type": "integer"}, "zip": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "forecast", "parameters": PARAMETERS}}]
CALLED = [{"name": "forecast", "arguments": {"days": 3, "zip": "10115"}}]


@dataclass
class Family:
    call: str
    flags: str = ""
    prefix: str = ""  # What the template writes when thinking is on
    opener: str = "<think>"
    closer: str = "</think>"
    markers: tuple = ("<think>", "</think>", "<tool_call>", "</tool_call>")

    def script(self, thinks, ending):
        thought = f"{'' if self.prefix else self.opener}Let me see.\n{self.closer}\n\n"
        return thought * thinks + ending

    @property
    def template(self):
        words = {"CALL": self.call, "OPEN": self.opener, "CLOSE": self.closer, "PREFIX": self.prefix}
        template = TEMPLATE
        for word, text in words.items():
            template = template.replace(word, text)
        return template


XML = "<tool_call>\n<function=forecast>\n<parameter=days>{0}3{0}</parameter>\n<parameter=zip>{0}10115{0}</parameter>\n</function>\n</tool_call>"  # noqa: E501
FAMILIES = {
    "qwen3": Family(f"<tool_call>\n{json.dumps(CALLED[0])}\n</tool_call>", markers=()),  # Markers in pieces
    "mimo": Family(XML.format(""), "--reasoning-parser mimo --tool-call-parser mimo"),
    "nemotron_v3": Family(
        XML.format("\n"), "--reasoning-parser nemotron_v3 --tool-call-parser qwen3_coder", "<think>\n"
    ),
    "gemma4": Family(
        '<|tool_call>call:forecast{days:3,zip:<|"|>10115<|"|>}<tool_call|>',
        opener="<|channel>thought\n",
        closer="<channel|>",
        markers=("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    ),
}


@pytest.fixture(scope="module", params=FAMILIES)
def served(request, tmp_path_factory):
    name, family, folder = request.param, FAMILIES[request.param], tmp_path_factory.mktemp("parrot")
    scripts = [family.script(*pair) for pair in itertools.product((False, True), ("Sunny.", family.call))]
    parrot = Parrot(folder, family.template, scripts, list(family.markers), are_special=name == "gemma4")
    with start(folder, folder, *family.flags.split()) as server:
        assert f"Reasoning parser: {name}." in server.greeting
        yield server, family, parrot
        assert server.new_output() == ""


def test_the_matrix(served):
    server, family, parrot = served
    past_call = {"id": "a", "function": {"name": "forecast", "arguments": '{"days": 1}'}}
    history = [
        {"role": "user", "content": "And today?"},
        {"role": "assistant", "reasoning": "Earlier.", "tool_calls": [past_call]},
        {"role": "tool", "tool_call_id": "a", "content": "Rain"},
    ]
    noises = ["", "<tool_call>", "<|tool_call>", family.opener, family.closer]
    for is_later, has_tools, thinks, noise in itertools.product(*[(False, True)] * 3, noises):
        messages = [
            {"role": "system", "content": noise},
            *history * is_later,
            {"role": "user", "content": noise},
        ]
        reply = both_ways(
            server,
            messages=messages,
            tools=TOOLS * has_tools,
            chat_template_kwargs={"enable_thinking": thinks},
            **parrot.writing(family.script(thinks, family.call if has_tools else "Sunny.")),
        )
        ending = ("", CALLED, "tool_calls") if has_tools else ("Sunny.", [], "stop")
        assert (reply.content, reply.summary("tool_calls"), reply.finish_reason) == ending
        assert reply.reasoning == "Let me see." * thinks
        earlier = f"Earlier.{family.closer}[days=1]"
        assert (earlier in parrot.tokenizer.decode(reply.prompt)) == is_later


def test_a_required_call_follows_the_reasoning(served):
    server, family, parrot = served
    parameters = {"properties": {"days": {"const": 4}}, "required": ["days"], "additionalProperties": False}
    tool = {"type": "function", "function": {"name": "other", "parameters": parameters}}
    fields = parrot.writing(family.script(bool(family.prefix), "Sunny."))
    reply = both_ways(server, **fields, tools=[*TOOLS, tool], tool_choice=tool)
    assert (reply.reasoning, reply.content) == ("Let me see." * bool(family.prefix), "")
    assert reply.summary("tool_calls") == [{"name": "other", "arguments": {"days": 4}}]


def test_a_budget_and_an_answer_that_never_comes(served):
    server, family, parrot = served
    fields = parrot.writing(family.script(True, "Sunny."))
    cut = both_ways(server, **fields, thinking_token_budget=1)
    assert cut.reasoning_tokens <= 1 and cut.content.endswith("Sunny.")
    unfinished = both_ways(
        server, **fields, stop="see", chat_template_kwargs={"force_nonempty_content": True}
    )
    moves = "nemotron" in family.flags
    assert (unfinished.content, unfinished.reasoning) == (("Let me", "") if moves else ("", "Let me"))
