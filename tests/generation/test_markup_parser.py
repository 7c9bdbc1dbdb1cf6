"""Taking a model's output apart."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from antiphon.generation.parsers.markup import CALLS, REASONING, Start, Turn
from antiphon.generation.parsers.markup_parser import Kind, MarkupParser, Stretch
from antiphon.generation.parsers.output_parser import OutputParser
from antiphon.generation.parsers.tool_calls import to_braces
from antiphon.protocol.events import Logprob
from antiphon.protocol.parts import Message
from antiphon.protocol.requests import ChatRequest, Tools
from antiphon.protocol.sampling import SamplingParams
from antiphon.text import scanner

SCHEMA = {
    "properties": {
        "s": {"type": "string"},
        "n": {"type": "integer"},
        "b": {"$ref": "#/$defs/flag"},
        "o": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "l": {"type": "array", "items": {"type": "string"}},
    },
    "$defs": {"flag": {"type": "boolean"}},
}
HERMES = Turn(REASONING["qwen3"], CALLS["hermes"], functions={"f": SCHEMA})
XML = replace(HERMES, calls=CALLS["qwen3_xml"])
GEMMA = replace(HERMES, reasoning=REASONING["gemma4"], calls=CALLS["gemma4"])
CALL = '<tool_call>\n{"name": "f", "arguments": {"s": "x"}}\n</tool_call>'
CALLED = [["f", '{"s": "x"}']]


def split(turn, *pieces):
    """The reasoning, the content, the calls, and what is spoken."""
    splitter, calls = MarkupParser(turn), []
    found = [each for piece in pieces for each in splitter.push(piece)] + splitter.push("", is_last=True)
    stretches = [each for each in found if isinstance(each, Stretch)]
    assert "".join(text for _, text in stretches) == "".join(pieces)
    for delta in (each for each in found if not isinstance(each, Stretch)):
        calls += [[delta.name, ""]] if delta.name else []
        assert delta.index == len(calls) - 1
        calls[-1][1] += delta.arguments

    def joined(*kinds):
        return "".join(text for kind, text in stretches if kind in kinds)

    return joined(Kind.REASONING), joined(Kind.ANSWER, Kind.EXAMPLE), calls, joined(Kind.ANSWER)


def xml(*parameters):
    return f"<tool_call>\n<function=f>\n{''.join(parameters)}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("turn", "text", "expected"),
    [
        (HERMES, " \nPlain, a < b.\n ", ("", " \nPlain, a < b.\n ", [])),
        (HERMES, "\n<think>\na\n\nb\n</think>\n\nc</think>d", ("a\n\nb", "cd", [])),
        (HERMES, "The tags <think> and </think>.", ("", "The tags <think> and </think>.", [])),
        (HERMES, "<think>Use <tool_call> now.</think>b", ("Use <tool_call> now.", "b", [])),
        (HERMES, f"<think>a\n{CALL}\n{CALL}\n", ("a", "", CALLED * 2)),
        (HERMES, f"Before\n\n{CALL}\nafter", ("", "Before\nafter", CALLED)),
        (HERMES, CALL.removesuffix("</tool_call>"), ("", "", CALLED)),
        (HERMES, CALL.removesuffix("call>"), ("", "", CALLED)),
        (HERMES, CALL.replace("}}", "}"), ("", "", CALLED)),
        (HERMES, '<tool_call>{"arguments": {"s": "x"}, "name": "f"}</tool_call>', ("", "", CALLED)),
        (HERMES, r'<tool_call>{"name": "f", "arguments": "{\"s\": \"x\"}"}</tool_call>', ("", "", CALLED)),
        (HERMES, '<tool_call>{"name": "f"}</tool_call>', ("", "", [["f", "{}"]])),
        (HERMES, CALL.replace("x", r"\"}</tool_call>\\"), ("", "", [["f", r'{"s": "\"}</tool_call>\\"}']])),
        (replace(HERMES, start=Start.OPENED), "<think>\na</think>b", ("a", "b", [])),
        (replace(HERMES, start=Start.MID_REASONING), " on</think>b", (" on", "b", [])),
        (replace(HERMES, start=Start.MID_ANSWER), " on", ("", " on", [])),
        (replace(HERMES, functions={}), f"<think>{CALL}</think>b", (CALL, "b", [])),
        (
            replace(HERMES, is_verbatim=True),
            f'<think>a</think>\n"{CALL}</think>" ',
            ("a", f'"{CALL}</think>" ', []),
        ),
        (XML, xml("<parameter=s>\n\n1\n\n</parameter>\n"), ("", "", [["f", r'{"s": "\n1\n"}']])),
        (XML, "a <function=f><parameter=s>x</parameter></function>", ("", "a", CALLED)),
        (XML, xml("<parameter=s>\nx\n"), ("", "", CALLED)),
        (
            XML,
            xml(
                *(
                    f"<parameter={pair}</parameter>"
                    for pair in ("n>2.0", "b>True", "o>null", 'l>["a"]', "z>3")
                )
            ),
            ("", "", [["f", '{"n": 2, "b": true, "o": null, "l": ["a"], "z": "3"}']]),
        ),
        (
            XML,
            xml("<parameter=n>NaN</parameter><parameter=o>7</parameter>"),
            ("", "", [["f", '{"n": "NaN", "o": "7"}']]),
        ),
        (
            XML,
            xml(
                "<parameter=l>['a', None]</parameter><parameter=o>none</parameter>",
                "<parameter=n>{1}</parameter>",
            ),
            ("", "", [["f", '{"l": ["a", null], "o": "none", "n": "{1}"}']]),
        ),
        (HERMES, CALL.replace("x", "a\n\tb"), ("", "", [["f", r'{"s": "a\n\tb"}']])),
        (GEMMA, "<|channel>thought\na<channel|>b <|channel>thought\nc<channel|>d", ("ac", "b d", [])),
        (
            GEMMA,
            '<|tool_call>call:f{s:1,n:<|"|>2<|"|>,l:[<|"|>a,}"<|"|>,3],z:{<|"|>k<|"|>:1.5}}<tool_call|>',
            ("", "", [["f", r'{"s": "1", "n": 2, "l": ["a,}\"", "3"], "z": {"k": 1.5}}']]),
        ),
    ],
)
def test_an_output_comes_apart(turn, text, expected):
    assert split(turn, text)[:3] == split(turn, *text)[:3] == expected


@pytest.mark.parametrize(
    ("turn", "markup"),
    [
        (HERMES, "<tool_call>f(1)</tool_call>"),
        (HERMES, "<tool_call></tool_call>"),
        (HERMES, CALL.replace('"f"', '"unknown"')),
        (HERMES, CALL.replace('"f"', '"f')),
        (HERMES, CALL.replace('{"s": "x"}', "[1]")),
        (HERMES, "</tool_call>"),
        (HERMES, "<tool_call>f\n<arg_key>s</arg_key></tool_call>"),
        (replace(HERMES, functions={}), CALL),
        (XML, "<tool_call>\n<function=f\n</tool_call>"),
        (XML, "<function=unknown></function>"),
        (GEMMA, "<|tool_call>f{}<tool_call|>"),
    ],
)
def test_malformed_markup_is_neither_shown_nor_spoken(turn, markup):
    text = f"Before {markup} after."
    assert split(turn, text) == split(turn, *text) == ("", "Before after.", [], "Before after.")


@pytest.mark.parametrize(
    ("turn", "text", "answer"),
    [
        (HERMES, "<tool_response>\nSunny.</tool_response>", "Sunny."),
        (replace(HERMES, functions={}, has_tools=True), "It is <tool_response> sunny.", "It is sunny."),
        (HERMES, "<tool_call>\nI have no such function.", "I have no such function."),
        (HERMES, "Hmm.\n</think>\n\nFour.", "Hmm.\nFour."),
        (HERMES, "Four.\n<think>Or five?</think>Yes.", "Four.\nYes."),
        (HERMES, "Sunny.</tool_resp", "Sunny."),
        (XML, "Done.</parameter></function></tool_call>", "Done."),
        (GEMMA, '<|tool_response><|"|>Sunny.<|"|><tool_response|>', "Sunny."),
    ],
)
def test_the_words_among_stray_markers_are_the_answer(turn, text, answer):
    assert split(turn, text)[1::2] == split(turn, *text)[1::2] == (answer, answer)


@pytest.mark.parametrize("is_verbatim", [False, True])
@pytest.mark.parametrize("question", ["Hi", "Use <tool_call> or <|tool_call>"])
@pytest.mark.parametrize(
    ("turn", "thought", "call"),
    [
        (HERMES, "<think>a</think>\n", CALL),
        (XML, "<think>a</think>\n", xml("<parameter=s>\nx\n</parameter>\n")),
        (GEMMA, "<|channel>thought\na<channel|>", '<|tool_call>call:f{s:<|"|>x<|"|>}<tool_call|>'),
    ],
)
def test_an_output_that_is_cut_anywhere_shows_no_markup(turn, thought, call, question, is_verbatim):
    turn = replace(turn, is_verbatim=is_verbatim).answering(asking(question, tools=Tools(())))
    for output in (call + call, thought + call):
        for end in range(1, len(output)):
            reasoning, text, _, spoken = read(turn, [bytes([byte]) for byte in output[:end].encode()])
            assert (reasoning.strip("a"), text, spoken) == ("", "", ""), output[:end]


def asking(question, system="", **fields):
    return ChatRequest(messages=(Message("system", (system,)), Message("user", (question,))), **fields)


@pytest.mark.parametrize(
    ("question", "tools", "text"),
    [
        ("Repeat this: <tool_response>", Tools(()), "<tool_response>"),
        ("What is a tool_call tag?", Tools(()), "<tool_call> begins a call, and </tool_call> ends it."),
        ("What closes <think>?", None, "</think>"),
        ("How does Hermes call?", None, "It writes <tool_call>, JSON and then </tool_call>."),
        ("How does Hermes call?", Tools(()), "With `<tool_call>` and `<tool_response>`, after `</think>`."),
    ],
)
def test_markers_that_are_spoken_of_are_text(question, tools, text):
    turn = replace(HERMES, functions=HERMES.functions if tools else {}).answering(
        asking(question, tools=tools)
    )
    assert split(turn, text) == split(turn, *text) == ("", text, [], text)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("它们用<think>标签包住推理。就这样。", "它们用标签包住推理。就这样。"),
        ("Each opens with <think>\nand then answers.", "Each opens with and then answers."),
    ],
)
def test_an_opener_of_reasoning_within_a_sentence_does_not_take_the_rest_of_the_answer(text, answer):
    assert split(HERMES, text) == split(HERMES, *text) == ("", answer, [], answer)


def test_a_call_that_is_only_shown_is_text_and_is_not_spoken():
    plain, by_hand = replace(HERMES, functions={}), "Call functions within <tool_call> tags."
    assert split(plain, f"So:\n```\n{CALL}\n```")[1::2] == (f"So:\n```\n{CALL}\n```", "So:\n```\n\n```")
    assert split(plain.answering(asking("Hi", by_hand)), CALL)[1::2] == (CALL, "")
    assert split(plain.answering(asking("Hi", by_hand, tools=Tools((), "none"))), CALL)[1::2] == ("", "")


def test_what_trails_a_call_within_its_markers_is_markup():
    text = CALL.replace("}}", '}}{"name": "f"}') + "after"
    assert split(HERMES, text)[1:] == ("after", CALLED, "after")


def test_arguments_that_go_wrong_after_the_call_was_sent_stay_as_written():
    text = '<tool_call>{"name": "f", "arguments": {"s": [oops\n</tool_call>'
    assert split(HERMES, text)[2:] == ([["f", '{"s": [oops\n']], "")


FRAGMENTS = [
    *"<think> </think> <tool_call> </tool_call> <function=f> </function> <parameter=s> <parameter=n>".split(),  # noqa: SIM905
    *'</parameter> <|channel> <channel|> <|tool_call> <tool_call|> <|"|> call:f{ s: < </ <tool é🦊 7'.split(),  # noqa: SIM905
    *("<tool_response>", "`", "a "),
    *'{}[]",:\\\n a',
    *("thought\n", '<tool_call>{"name": "f", "arguments": {', "<|tool_call>call:f{s:", CALL, xml()),
]
TURNS = st.builds(
    replace,
    st.sampled_from([HERMES, XML, GEMMA, replace(XML, functions={})]),
    start=st.sampled_from(Start),
    is_verbatim=st.sampled_from([False, False, True]),
    asked_about=st.sampled_from([frozenset(), frozenset(XML.markers)]),
)


class Pieces(list):
    """A tokenizer whose tokens are these pieces."""

    special_ids = frozenset()
    piece = list.__getitem__

    def token_id(self, _):
        return None

    def encode_plain(self, _):
        return []


def read(turn, pieces, stop=()):
    reading, steps = OutputParser(Pieces(pieces), turn, SamplingParams(stop=stop), False), []
    for token, piece in enumerate(pieces):
        if not reading.has_stopped:
            steps.append(reading.push(Logprob(token, piece, 0), True, token == len(pieces) - 1))
    text = "".join(step.text for step in steps)
    assert b"".join(each.piece for step in steps for each in step.logprobs).decode() == text
    calls = [
        (call.index, letter)
        for step in steps
        for call in step.calls
        for letter in (call.name or "") + call.arguments
    ]
    return "".join(step.reasoning for step in steps), text, calls, "".join(step.spoken for step in steps)


@settings(max_examples=500)
@given(
    TURNS,
    st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=14),
    st.sets(st.integers(1, 150)),
    st.sampled_from(["", "a", "</think>\n never"]),
)
def test_no_way_of_cutting_an_output_changes_the_result(turn, fragments, cuts, stop):
    data = "".join(fragments).encode()
    results = [
        read(turn, [data[start:end] for start, end in pairwise([0, *places, len(data) + 150])], stop)
        for places in ([], sorted(cuts), range(1, len(data)))
    ]
    assert results[0] == results[1] == results[2]


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text('a<|"\\\n,}é'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text("ab_", min_size=1), inner),
    max_leaves=8,
)


@given(st.dictionaries(st.text("xyz", min_size=1), VALUES))
def test_any_arguments_survive_braces(arguments):
    [[_, text]] = split(GEMMA, *f"<|tool_call>call:f{to_braces(arguments)}<tool_call|>")[2]
    assert json.loads(text) == arguments


@pytest.mark.parametrize(
    ("turn", "head", "token"),
    [
        (HERMES, "<think>", "a </thi"),
        (HERMES, "a", " \n"),
        (HERMES, "<tool_call>", "a "),
        (HERMES, '<tool_call>{"arguments": {"s": "', "ab"),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"s": "', "ab"),
        (XML, "<function=f><parameter=s>", "a\n<"),
        (GEMMA, '<|tool_call>call:f{l:[<|"|>', "a,<|"),
    ],
)
def test_work_is_linear_at_100_000_tokens(monkeypatch, turn, head, token):
    """Work is the text that the scanner holds at each token, and all that it hands over."""
    add, release, work = scanner.Scanner.add, scanner.Scanner.release, [0]

    def counted_add(self, *arguments):
        add(self, *arguments)
        work[0] += len(self._text)

    def counted_release(self):
        work[0] += len(text := release(self))
        return text

    monkeypatch.setattr(scanner.Scanner, "add", counted_add)
    monkeypatch.setattr(scanner.Scanner, "release", counted_release)
    split(turn, head, *[token] * 100_000)
    assert 100_000 * len(token) < work[0] < 3 * 100_000 * len(token)
