"""Whatever was cut short says so."""

import asyncio

import pytest

from antiphon.protocol.events import CallDelta, Finished, Started, TextDelta
from tests.realtime.line import Line, of, said
from tests.realtime.test_bounds import open_conversation


def respond(*script):
    """The events of one response, from a model that sends these."""

    async def run(request, conversation):
        assert request.is_streamed
        for event in (Started((1,)), *script):
            yield event

    async def converse():
        with open_conversation(run) as conversation:
            await conversation.receive({"type": "response.create"})
            events = []
            async for event in conversation.events():
                events.append(event)
                if event["type"] == "response.done":
                    return events

    return asyncio.run(converse())


@pytest.mark.parametrize(
    ("finished", "status"),
    [
        (Finished(0, "stop"), "completed"),
        (Finished(0, "length"), "incomplete"),
        (Finished(0, "stop", speech_was_stopped=True), "incomplete"),
    ],
)
def test_speech_that_was_stopped_is_incomplete(finished, status):
    response = respond(TextDelta(0, 1, "Hello", ()), finished)[-1]["response"]
    assert response["status"] == response["output"][0]["status"] == status


def test_only_whole_calls_are_announced_as_done():
    calls = CallDelta(0, "whole", '{"a": 1}'), CallDelta(1, "cut", '{"a": ')
    events = respond(TextDelta(0, 1, "", (), calls=calls), Finished(0, "length"))
    assert [item["status"] for item in events[-1]["response"]["output"]] == ["completed", "incomplete"]
    assert [event["name"] for event in of(events, "arguments.done")] == ["whole"]


@pytest.mark.parametrize("most", [3, 50])
def test_a_forced_call_that_is_cut_shows_no_markup(cascade, most):
    text = {"type": "string", "minLength": 2000}
    parameters = {"type": "object", "properties": {"text": text}, "required": ["text"]}
    with Line(cascade) as line:
        line.update(tools=[{"type": "function", "name": "save", "parameters": parameters}])
        line.add("Save a long story.")
        events = line.respond(tool_choice="required", max_output_tokens=most, temperature=0)
    response = events[-1]["response"]
    assert {each["status"] for each in (response, *response["output"])} == {"incomplete"}
    assert "<" not in said(events) + str(response["output"])
    assert not of(events, "arguments.done")
