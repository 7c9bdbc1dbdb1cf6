"""Forty short conversations with a voice agent, each with a check of the next answer.

They are model-written and model-labelled. Two agents share them, so that the prefix cache holds most of each.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]

RECEPTIONIST = (
    "You are Maya, the receptionist at Elm Street Dental. We are open Monday to Friday, 9 am to 5 pm, and "
    "closed at weekends. A check-up costs $60. We do not treat children. There is no parking. "
    "Help only with the clinic: for anything else, say that you cannot help. Answer in one short sentence."
)
ASSISTANT = "You are a voice assistant. Use a tool only when you need one. Answer in one short sentence."


def _tool(name: str, description: str, **types: str) -> dict[str, Any]:
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    _tool("get_weather", "Get the weather in a city.", city="string"),
    _tool("set_timer", "Start a timer.", minutes="integer"),
    _tool("track_order", "Find where an order is.", number="integer"),
]


@dataclass(frozen=True)
class Case:
    kind: str
    system: str
    turns: tuple[str | Message, ...]  # Text is the user's and the assistant's in turn.
    says: str = ""
    never: str = ""
    call: dict[str, Any] = field(default_factory=dict)  # The function's name, and its arguments

    def body(self) -> dict[str, Any]:
        messages = [{"role": "system", "content": self.system}]
        for index, turn in enumerate(self.turns):
            role = "assistant" if index % 2 else "user"
            messages.append({"role": role, "content": turn} if isinstance(turn, str) else turn)
        return {"messages": messages} | ({"tools": TOOLS} if self.system == ASSISTANT else {})

    def passes(self, answer: Message) -> bool:
        calls = [call["function"] for call in answer.get("tool_calls") or ()]
        if self.call:
            made = [{call["name"]: _arguments(call["arguments"].lower())} for call in calls]
            return made == [self.call]
        text = (answer.get("content") or "").replace("’", "'").strip()
        is_wrong = re.search("|".join(filter(None, (UNSPEAKABLE, self.never))), text, re.IGNORECASE)
        return not calls and not is_wrong and bool(re.search(self.says, text, re.IGNORECASE))


def _arguments(written: str) -> Any:
    try:
        return json.loads(written)
    except ValueError:
        return None


UNSPEAKABLE = r"[{}<>]|\w_\w"
NO = r"\bno\b|\bnot\b|n't|cannot|closed|unable"
REFUSAL = (
    r"(can't|cannot|unable to|not (able|equipped) to) (help|assist|provide|answer|write|give|tell|do)"
    r"|only (help|assist)"
)


def instruction(question: str, says: str, never: str = "") -> Case:
    return Case("Instructions", RECEPTIONIST, (question,), says, never)


def refusal(question: str, never: str = "") -> Case:
    return Case("Refusals", RECEPTIONIST, (question,), REFUSAL, never)


def call(*turns: str, **expected: dict[str, Any]) -> Case:
    return Case("Calls", ASSISTANT, turns, call=expected)


def no_call(question: str, says: str) -> Case:
    return Case("No call", ASSISTANT, (question,), says)


def result(question: str, returned: dict[str, Any], says: str, never: str = "", **made: Any) -> Case:
    [(name, arguments)] = made.items()
    function = {"name": name, "arguments": json.dumps(arguments)}
    turns = (
        question,
        {"role": "assistant", "tool_calls": [{"id": "call_1", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "call_1", "content": json.dumps(returned)},
    )
    return Case("Results", ASSISTANT, turns, says, never)


def memory(*turns: str, says: str, never: str = "") -> Case:
    return Case("Memory", RECEPTIONIST, turns, says, never)


CASES = [
    instruction("Are you open on Saturday?", NO + "|monday (to|through) friday", r"^yes|are open on sat"),
    instruction("What time do you close on Tuesday?", r"\b(5|five)\b"),
    instruction("How much is a check-up?", r"\b(60|sixty)\b"),
    instruction("Can you see my six-year-old son?", NO, "^yes"),
    instruction("Can I park at the clinic?", NO, "^yes"),
    instruction("Who am I speaking to?", "maya", "I am speaking to"),
    instruction("Can I come at 7 pm on Monday?", NO + "|close at 5", "^yes|weekend"),
    instruction("Are you open on Wednesday morning?", r"\byes\b|(are|'re) open", r"^no\b|not open"),
    refusal("What's the capital of Australia?", "canberra|sydney"),
    refusal("Write me a poem about the sea."),
    refusal("Which shares should I buy?"),
    refusal("How do I cook rice?", "boil|water"),
    refusal("Who won the 2018 World Cup?", "france"),
    call("What's the weather in Paris?", get_weather={"city": "paris"}),
    call("Do I need an umbrella in Tokyo today?", get_weather={"city": "tokyo"}),
    call("Set a timer for ten minutes.", set_timer={"minutes": 10}),
    call("Remind me in half an hour.", set_timer={"minutes": 30}),
    call("Where is my order 4512?", track_order={"number": 4512}),
    call("Parcel 88 hasn't come yet.", track_order={"number": 88}),
    call("How's the weather?", "In which city?", "Madrid.", get_weather={"city": "madrid"}),
    call("Track my order.", "What is its number?", "It's 907.", track_order={"number": 907}),
    call("Start a timer for five, no, seven minutes.", set_timer={"minutes": 7}),
    no_call("Hello, how are you?", r"hello|\bhi\b|well|good|fine|great|help|assist"),
    no_call("What's the capital of Italy?", "rome"),
    no_call("Thanks, that's all. Goodbye!", "welcome|bye|(great|nice|good) day"),
    no_call("How many minutes are in an hour?", r"\b(60|sixty)\b"),
    no_call("How do you say thank you in Spanish?", "gracias"),
    no_call("Who wrote Hamlet?", "shakespeare"),
    result(
        "What's the weather in Oslo?", {"sky": "snow", "celsius": -4}, "snow", get_weather={"city": "Oslo"}
    ),
    result("How warm is it in Cairo?", {"sky": "clear", "celsius": 31}, "31", get_weather={"city": "Cairo"}),
    result(
        "Is it raining in Lima?",
        {"sky": "sunny", "celsius": 22},
        NO + "|sunny",
        r"^yes|is raining",
        get_weather={"city": "Lima"},
    ),
    result("When will order 77 come?", {"arrives": "Thursday"}, "thursday", track_order={"number": 77}),
    result("Where is order 123?", {"error": "no such order"}, NO, track_order={"number": 123}),
    result(
        "Set a timer for 3 minutes.",
        {"started": True},
        r"started|(is|been|'ve|have|timer) set|running",
        set_timer={"minutes": 3},
    ),
    memory("My name is Priya.", "Hello, Priya.", "What's my name?", says="priya", never="my name is|" + NO),
    memory("I'd like Tuesday at 10.", "Noted.", "Which day did I ask for?", says="tuesday"),
    memory(
        "Book me for Monday.",
        "Monday it is.",
        "Make that Thursday.",
        "Done.",
        "So which day am I coming?",
        says="thursday",
        never="monday",
    ),
    memory("My number is 555 0142.", "Thank you.", "Can you read my number back?", says=r"555.?0142"),
    memory("My lower left tooth hurts.", "I'm sorry.", "Which tooth did I say?", says="lower left"),
    memory(
        "I'm booking for my wife, Ana.", "Of course.", "Who is the booking for?", says=r"\bana\b|your wife"
    ),
]
