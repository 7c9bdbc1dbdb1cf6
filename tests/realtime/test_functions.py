"""Calls and reasoning in a live conversation."""

import json

import pytest

from tests.realtime.line import TEXT, Line, kinds, of, said, sound
from tests.realtime.test_speech import heard, turn
from tests.server.served import words


@pytest.fixture
def line(thinker, think_cases):
    [tool] = think_cases["one_turn_tools"]["request"]["tools"]
    with Line(thinker) as line:
        line.update(temperature=0, max_output_tokens=200, tools=[{"type": "function", **tool["function"]}])
        yield line


def test_a_spoken_question_makes_a_call_and_its_result_is_spoken(thinker, line):
    line.append(turn(thinker, "What iz the weather in Paris?"))  # The voice slurs "is".
    events = line.until("response.done")
    [call], [done] = events[-1]["response"]["output"], of(events, "arguments.done")
    assert (call["name"], json.loads(call["arguments"])) == ("get_weather", {"city": "Paris"})
    assert (
        done["arguments"] == call["arguments"] == "".join(e["delta"] for e in of(events, "arguments.delta"))
    )
    assert (said(events).strip(), sound(events)) == ("", b"")
    reasoning = "".join(event.get("reasoning", "") for event in events)
    assert reasoning.strip() == "The user wants the weather in Paris, so I call the function."

    result = {"type": "function_call_output", "call_id": "another", "output": "18 degrees, cloudy"}
    assert line.refusal("conversation.item.create", item=result)["param"] == "item.call_id"
    line.send("conversation.item.create", item=result | {"call_id": call["call_id"]})
    assert kinds(line.settle()) == ["conversation.item.added", "conversation.item.done"]
    answer = line.respond()
    assert said(answer).strip() == "Paris is cloudy at 18 degrees."
    assert heard(thinker, sound(answer)) == words(said(answer))


def test_words_before_a_call_are_spoken_and_its_markup_is_not(thinker, line):
    line.add("Tell me your plan, then check Madrid.")
    events = line.respond()
    assert [item["type"] for item in events[-1]["response"]["output"]] == ["message", "function_call"]
    assert heard(thinker, sound(events)) == words("Let me look up Madrid for you.")


def test_two_calls_at_once(line):
    line.add("Check both Cairo and Tokyo.")
    calls = line.respond(**TEXT)[-1]["response"]["output"]
    assert [json.loads(call["arguments"])["city"] for call in calls] == ["Cairo", "Tokyo"]
    assert len({call["call_id"] for call in calls}) == 2


def test_reasoning_can_be_turned_off(line):
    line.update(TEXT, tools=[], reasoning={"effort": "none"})
    line.add("What is two plus three?")
    assert said(line.respond()).strip() == "Five, without thinking."
