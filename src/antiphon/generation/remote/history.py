"""A conversation, in an order that the other server takes. Speech makes orders that typed chat never does."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, takewhile

from antiphon.protocol.parts import Message

PAUSE = Message("user", ("…",))


def with_results_after_calls(messages: Sequence[Message]) -> Iterator[Message]:
    """A person may speak while a function runs, and hosted servers refuse a call with no result after it."""
    places: list[list[Message]] = []
    awaited: dict[str | None, list[Message]] = {}
    for message in messages:
        if message.role == "tool" and message.call_id in awaited:
            awaited.pop(message.call_id)[0] = message
            continue
        places.append([message])
        for call in message.calls:
            awaited[call.id] = [Message("tool", ("No result yet.",), call_id=call.id)]
            places.append(awaited[call.id])
    return (message for [message] in places)


def alternating(messages: Sequence[Message]) -> Iterator[Message]:
    """For a template that wants one system message at most, and then the user and the assistant in turn."""
    leading = len(list(takewhile(lambda message: message.role == "system", messages)))
    turns = [replace(each, role="user") if each.role == "system" else each for each in messages[leading:]]
    opening = [] if turns and turns[0].role == "user" else [PAUSE]
    for role, group in groupby([*messages[:leading], *opening, *turns], lambda message: message.role):
        run = list(group)
        parts = tuple(part for each in run for part in each.parts)
        yield from run if role == "tool" else [replace(run[-1], parts=parts)]
