"""`response_format`, and vLLM's `structured_outputs`."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import ConfigDict, Field

from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.requests import Grammar
from antiphon.server.schemas.fields import Fields
from antiphon.server.schemas.tools import read_grammar

_ANY_OBJECT = {"type": "object"}


class _NamedSchema(Fields):
    source: Any = Field(True, alias="schema")
    strict: bool = False


class _ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class _StructuredOutputs(Fields):
    model_config = ConfigDict(extra="forbid")

    schema_: Any = Field(None, alias="json")
    regex: Any = None
    choice: Any = None
    grammar: Any = None
    json_object: bool = False
    disable_any_whitespace: bool = False  # JSON never has free white space here.
    disable_additional_properties: Literal[False] = False


class FormatFields(Fields):
    response_format: _ResponseFormat | None = None
    structured_outputs: _StructuredOutputs = _StructuredOutputs(json=None)

    def grammar(self) -> Grammar | None:
        options, format = self.structured_outputs, self.response_format
        grammars = [
            read_grammar(kind, source, f"structured_outputs.{kind}")
            for kind in ("json", "regex", "choice", "grammar")
            if (source := options.schema_ if kind == "json" else getattr(options, kind)) is not None
        ]
        if options.json_object:
            grammars.append(read_grammar("json", _ANY_OBJECT, "structured_outputs.json_object"))
        if format and format.type == "json_object":
            grammars.append(read_grammar("json", _ANY_OBJECT, "response_format"))
        elif format and format.type == "json_schema":
            if not format.json_schema:
                raise InvalidRequest(
                    "`response_format.json_schema` is required.", "response_format.json_schema"
                )
            grammar = read_grammar("json", format.json_schema.source, "response_format")
            grammars.append(replace(grammar, is_strict=format.json_schema.strict))
        if len(grammars) > 1:
            first, second = (each.param for each in grammars[:2])
            raise InvalidRequest(f"`{first}` and `{second}` exclude each other.", first)
        return next(iter(grammars), None)
