"""Functions, calls and results as plain turns, for a template that has no place for them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from antiphon.generation.parsers.markup import CallMarkers
from antiphon.generation.parsers.tool_calls import to_braces, to_json
from antiphon.protocol.parts import Message, Part, ToolCall

# Without it, a small model often repeats its call, or the result with its tags.
_AFTER_RESULTS = "Answer in plain words, if you now can."


def _written(markers: CallMarkers, name: str, arguments: Any) -> str:
    if markers.notation == "braces":
        body = f"call:{name}{to_braces(arguments)}"
    elif markers.notation == "xml" and isinstance(arguments, dict):
        parameters = "".join(
            f"<parameter={key}>\n{value if isinstance(value, str) else to_json(value)}\n</parameter>\n"
            for key, value in arguments.items()
        )
        body = f"\n<function={name}>\n{parameters}</function>\n"
    else:
        body = f"\n{to_json({'name': name, 'arguments': arguments})}\n"
    return f"{markers.opener}{body}{markers.closer}"


def _described(function: Mapping[str, Any]) -> str:
    """Pydantic's schemas begin with `properties`, which a small model then takes for the argument's name."""
    shown = {key: value for key, value in function.items() if key != "strict"}
    if isinstance(schema := shown.get("parameters"), dict) and "type" in schema:
        shown["parameters"] = {"type": schema["type"]} | schema
    return to_json(shown)


def describe_functions(
    messages: Sequence[Message],
    definitions: Sequence[Mapping[str, Any]],
    markers: CallMarkers,
    takes_system: bool,
) -> tuple[Message, ...]:
    functions = "\n".join(_described(each["function"]) for each in definitions)
    example = _written(markers, "function_name", {"parameter_name": "value"})
    text = (
        f"You can call these functions:\n{functions}\n\nTo call one, write:\n{example}\n"
        "Its result will follow. If you need no function, or have the result, answer in plain words."
    )
    first, *rest = messages
    if first.role == "system":
        return replace(first, parts=(*filter(None, first.parts), text)), *rest
    if takes_system:
        return Message("system", (text,)), *messages
    return replace(first, parts=(text, *first.parts)), *rest


def spell_out_calls(
    messages: Sequence[Message], markers: CallMarkers, read: Callable[[ToolCall], dict[str, Any]]
) -> tuple[Message, ...]:
    spelled: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            parts: list[Part] = [
                part for each in group for part in ("<tool_response>", *each.parts, "</tool_response>")
            ]
            spelled.append(Message("user", (*parts, _AFTER_RESULTS)))
            continue
        for message in group:
            calls = [_written(markers, **read(call)["function"]) for call in message.calls]
            parts = [*filter(None, message.parts), *calls]
            spelled.append(replace(message, parts=tuple(parts), calls=()) if calls else message)
    return tuple(spelled)
