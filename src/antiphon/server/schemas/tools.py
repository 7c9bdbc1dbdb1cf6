"""Checks the functions and schemas of a request, whichever route it came by."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from antiphon.protocol.errors import InvalidRequest, LimitExceeded
from antiphon.protocol.requests import Grammar, Tools
from antiphon.server.schemas.fields import Fields

MAX_FUNCTIONS = 128
MAX_SCHEMA_CHARS = 256_000  # For one grammar, and for a request's functions together
MAX_SCHEMA_DEPTH = 64
_NAME = re.compile(r"[\w.:/-]{1,128}")


class _Function(Fields):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ChatTool(Fields):
    type: Literal["function"]
    function: _Function


def _check_size(value: Any, param: str) -> None:
    level, count = [value], len(value) if isinstance(value, str) else 0
    for _ in range(MAX_SCHEMA_DEPTH):
        inner = (
            (*each, *each.values()) if isinstance(each, Mapping) else each
            for each in level
            if isinstance(each, Mapping | list | tuple)
        )
        level = [item for items in inner for item in items]
        if len(level) <= MAX_SCHEMA_CHARS:
            count += sum(len(each) for each in level if isinstance(each, str))
        if (count := count + len(level)) > MAX_SCHEMA_CHARS:
            break
    else:
        if level:
            raise LimitExceeded(f"`{param}` is nested over the limit of {MAX_SCHEMA_DEPTH} levels.", param)
    try:
        if (
            count <= MAX_SCHEMA_CHARS
            and len(json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode())
            <= MAX_SCHEMA_CHARS
        ):
            return
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"`{param}` is not JSON: {error}.", param) from error
    raise LimitExceeded(f"`{param}` is over the limit of {MAX_SCHEMA_CHARS:,} characters.", param)


def read_tools(
    definitions: Sequence[Any] | None, choice: Any = None, parallel: bool | None = None, where: str = ""
) -> Tools | None:
    """Functions and `choice` may be nested under "function", as in chat, or flat.

    `where` is the path to these fields, for messages, such as "session.".
    """
    param, choice_param, definitions = f"{where}tools", f"{where}tool_choice", definitions or ()
    if len(definitions) > MAX_FUNCTIONS:
        raise LimitExceeded(f"`{param}` is over the limit of {MAX_FUNCTIONS} functions.", param)
    _check_size(definitions, param)
    functions: dict[str, dict[str, Any]] = {}
    for index, definition in enumerate(definitions):
        function = _read_function(definition, f"{param}.{index}")
        if functions.setdefault(function["name"], function) is not function:
            raise InvalidRequest(f"`{param}` has two functions named {function['name']}.", f"{param}.{index}")
    named = None
    if isinstance(choice, Mapping) and choice.get("type") == "function":
        inner = choice.get("function", choice)
        named, choice = inner.get("name") if isinstance(inner, Mapping) else None, "required"
        if not isinstance(named, str) or named not in functions:
            raise InvalidRequest(
                f"`{choice_param}` must name one of the functions in `{param}`.", choice_param
            )
    if choice not in (None, "none", "auto", "required"):
        raise InvalidRequest(f"`{choice_param}` must be none, auto, required or a function.", choice_param)
    if not functions:
        if choice == "required":
            raise InvalidRequest(f"`{choice_param}` requires a call, but `{param}` is empty.", choice_param)
        return None
    typed = tuple({"type": "function", "function": function} for function in functions.values())
    return Tools(typed, choice or "auto", named, parallel is not False)


def _read_function(definition: Any, where: str) -> dict[str, Any]:
    if not isinstance(definition, Mapping) or definition.get("type", "function") != "function":
        raise InvalidRequest(f"`{where}` must be an object of the type function.", where)
    if "function" in definition:
        definition, where = definition["function"], f"{where}.function"
    function = _Function.read(definition, where)
    if not _NAME.fullmatch(function.name):
        raise InvalidRequest(
            f"`{where}.name` must be 1 to 128 letters, digits or any of _-.:/", f"{where}.name"
        )
    if (function.parameters or {}).get("type", "object") != "object":
        raise InvalidRequest(f"`{where}.parameters` must describe an object.", f"{where}.parameters")
    checked = function.model_dump(exclude_none=True)
    return {
        key: checked[key] for key in definition if key in checked
    }  # The prompt keeps the request's order.


def read_grammar(kind: Literal["json", "regex", "choice", "grammar"], source: Any, param: str) -> Grammar:
    """For any JSON object, give the schema {"type": "object"}. The worker refuses what it cannot enforce."""
    if kind == "json" and isinstance(source, str):
        _check_size(source, param)
        try:
            source = json.loads(source)
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"`{param}` is not valid JSON.", param) from error
    _check_size(source, param)
    if kind == "json" and not isinstance(source, dict | bool):
        raise InvalidRequest(f"`{param}` must hold a JSON schema.", param)
    if kind == "choice" and not (
        isinstance(source, list) and source and all(isinstance(each, str) for each in source)
    ):
        raise InvalidRequest(f"`{param}` must be a list of one or more strings.", param)
    if kind in ("regex", "grammar") and not (isinstance(source, str) and source):
        raise InvalidRequest(f"`{param}` must be a string that is not empty.", param)
    return Grammar(kind, source, param)
