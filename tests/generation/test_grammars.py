"""Whatever a grammar lets through is read back as valid."""

import json

import jsonschema
import numpy as np
import pytest

from antiphon.generation.parsers.markup import CALLS, Turn
from antiphon.generation.structured_output.compiler import Compiler
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.requests import Grammar, Tools
from antiphon.text.tokenizer import Tokenizer
from tests.generation.test_markup_parser import split
from tests.tiny import VOCABULARY

FORMATS = ["hermes", "qwen3_xml", "mimo", "gemma4"]
NODE = {
    "type": "object",
    "properties": {
        "next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]},
        "on": {"type": "boolean"},
    },
    "required": ["next"],
    "additionalProperties": False,
}
PARAMETERS = {
    "type": "object",
    "properties": {
        "word": {"type": "string", "minLength": 2, "maxLength": 5},
        "code": {"type": "string", "pattern": "^[A-Z]{2}/\\d$"},
        "day": {"type": "string", "format": "date"},
        "unit": {"enum": ["°C", "a b", 3]},
        "count": {"type": "integer", "minimum": -3, "maximum": 12},
        "note": {"type": ["string", "null"], "maxLength": 3},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 2}, "minItems": 1, "maxItems": 3},
        "node": {"$ref": "#/$defs/node"},
    },
    "required": ["word", "count", "node"],
    "additionalProperties": False,
    "$defs": {"node": NODE},
}


@pytest.fixture(scope="module")
def compiler(tiny_llama):
    return Compiler(Tokenizer(tiny_llama), VOCABULARY, {2})


def bind_call(compiler, format, parameters, strict=True, choice="required"):
    function = {"name": "f", "parameters": parameters, "strict": strict}
    turn = Turn(calls=CALLS[format], functions={"f": parameters})
    return compiler.compile(None, Tools(({"function": function},), choice, parallel=False), turn, False), turn


def wander(binding, seed):
    """Text made of random choices among the allowed tokens."""
    random, matcher, text = np.random.default_rng(seed), binding.matcher.deep_copy(), b""
    while not matcher.is_stopped():
        bits = np.unpackbits(np.frombuffer(binding.mask(matcher), np.uint8), bitorder="little")
        token = int(random.choice(np.flatnonzero(bits)))
        assert matcher.consume_token(token)
        text += binding.vocabulary.tokens[token] if token != 2 else b""
    return text.decode()


def accepts(binding, text):
    matcher = binding.matcher.deep_copy()
    return matcher.consume_tokens(binding.vocabulary(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize("format", FORMATS)
def test_a_required_call_satisfies_its_schema(compiler, format):
    binding, turn = bind_call(compiler, format, PARAMETERS)
    seen = set()
    for seed in range(40):
        _, content, [[name, text]], _ = split(turn, wander(binding, seed))
        assert (content, name) == ("", "f")
        jsonschema.validate(json.loads(text), PARAMETERS, format_checker=jsonschema.FormatChecker(["date"]))
        seen |= json.loads(text).keys()
    assert seen == PARAMETERS["properties"].keys()


@pytest.mark.parametrize(
    ("format", "call"),
    [
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {"s": "a <b>", "n": 5}}\n</tool_call>'),
        (
            "qwen3_xml",
            "<tool_call>\n<function=f>\n<parameter=s>\na <b>\n</parameter>\n<parameter=n>\n5\n</parameter>\n"
            "</function>\n</tool_call>",
        ),
        (
            "mimo",
            "<tool_call>\n<function=f>\n<parameter=s>a <b></parameter>\n<parameter=n>5</parameter>\n"
            "</function>\n</tool_call>",
        ),
        ("gemma4", '<|tool_call>call:f{n:5,s:<|"|>a <b><|"|>}<tool_call|>'),
    ],
)
def test_a_strict_function_allows_free_text_and_the_models_own_layout(compiler, format, call):
    parameters = {"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}}
    binding, _ = bind_call(compiler, format, parameters, choice="auto")
    assert accepts(binding, "No call < here.") and accepts(binding, f"Two:\n{call}\n{call}")
    assert not accepts(binding, call.replace("5", "five"))
    assert not accepts(binding, call.replace("f", "g", 1 + ("<function" in call)))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "value", [{"type": "array", "uniqueItems": True}, {"type": "string", "format": "unheard-of"}]
)
def test_what_cannot_be_enforced_is_refused_only_if_strict(compiler, format, value):
    bind_call(compiler, format, {"properties": {"a": value}}, strict=False)
    with pytest.raises(InvalidRequest, match=r"`tools` cannot be enforced.*(uniqueItems|format)"):
        bind_call(compiler, format, {"properties": {"a": value}})


@pytest.mark.parametrize("format", FORMATS)
def test_no_broken_schema_raises_anything_but_a_refusal(compiler, format):
    keywords = (
        "type properties required items enum anyOf $ref pattern maxLength minItems additionalProperties"
    )
    refused = 0
    for keyword in keywords.split():
        for odd in (None, False, -1, 1e300, "\\", [], [[]], {"a": 1}):
            kinds = {"type": ["string", "array", "object"]}
            try:
                bind_call(compiler, format, {"properties": {"a": kinds | {keyword: odd}}, "required": ["a"]})
            except InvalidRequest:
                refused += 1
    assert refused > 30


@pytest.mark.parametrize(
    ("kind", "source", "good", "bad"),
    [
        ("regex", r"\d+/\w", "12/a", "١/a"),
        ("choice", ["a", 'a"b', "<|im_end"], 'a"b', "b"),
        ("grammar", 'root ::= "a" [0-9]+', "a12", "a"),
        ("grammar", 'start: "(" start ")" | "x"', "((x))", "(x"),
        ("json", {"type": "object"}, '{"a": [1,2], "b":null}', "{\n\n}"),
    ],
)
def test_each_kind_of_grammar(compiler, kind, source, good, bad):
    binding = compiler.compile(Grammar(kind, source, "given"), None, Turn(), False)
    assert accepts(binding, good) and not accepts(binding, bad)


def test_a_grammar_that_would_crash_or_hang_the_worker_is_refused(compiler):
    chain = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(7000)} | {"7000": {}}
    for kind, source in (("json", {"$ref": "#/$defs/0", "$defs": chain}), ("regex", "a?" * 100_000)):
        with pytest.raises(InvalidRequest, match="too complex"):
            compiler.compile(Grammar(kind, source, "given"), None, Turn(), False)
    assert accepts(compiler.compile(Grammar("regex", "a", "given"), None, Turn(), False), "a")


def test_a_strict_call_may_lack_its_outer_markers(compiler):
    binding, turn = bind_call(
        compiler, "qwen3_xml", {"properties": {"n": {"type": "integer"}}}, choice="auto"
    )
    call = "Now:\n<function=f>\n<parameter=n>\n5\n</parameter>\n</function>\n</tool_call>"
    assert accepts(binding, call) and not accepts(binding, call.replace("5", "five"))
    assert split(turn, call)[1:3] == ("Now:", [["f", '{"n": 5}']])


@pytest.mark.parametrize("format", FORMATS)
def test_references_lead_anywhere_in_the_schema(compiler, format):
    parameters = {
        "$id": "urn:example:tree",
        "type": "object",
        "properties": {
            "on": {"type": "boolean"},
            "described": {"allOf": [{"$ref": "#/properties/on"}], "description": "The same"},
            "flags": {"type": "array", "items": {"$ref": "#/properties/on"}, "maxItems": 1},
            "children": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1},
        },
        "required": ["described", "flags", "children"],
        "additionalProperties": False,
    }
    binding, turn = bind_call(compiler, format, parameters)
    calls = [json.loads(split(turn, wander(binding, seed))[2][0][1]) for seed in range(10)]
    for arguments in calls:
        jsonschema.validate(arguments, parameters)
    assert any(arguments["children"] for arguments in calls)


@pytest.mark.parametrize("format", FORMATS)
def test_look_around_is_refused_only_if_strict(compiler, format):
    parameters = {"properties": {"pattern": {"type": "string", "pattern": "^(?!x)."}}}
    bind_call(compiler, format, parameters, strict=False)
    with pytest.raises(InvalidRequest, match="look-around"):
        bind_call(compiler, format, parameters)
