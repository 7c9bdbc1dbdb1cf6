"""The chat requests that the tiny Qwen3 learns to answer, and the replies that a server must make of them."""

import json
from dataclasses import dataclass, replace

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {
    "type": "function",
    "function": {"name": "get_weather", "description": "Weather in a city", "parameters": CITY},
}
CLOCK = {"type": "function", "function": {"name": "get_time", "parameters": {"type": "object"}}}
AT_ONCE = {"chat_template_kwargs": {"enable_thinking": False}}


@dataclass
class Exchange:
    request: dict
    reasoning: str | None
    content: str | None = None
    calls: tuple = ()
    closes_reasoning: bool = True

    @property
    def written(self):
        calls = "\n".join(
            f"<tool_call>\n{json.dumps(x, ensure_ascii=False)}\n</tool_call>" for x in self.calls
        )
        thought = f"<think>\n{self.reasoning}\n" + "</think>\n\n" * self.closes_reasoning
        return thought * bool(self.reasoning) + "\n\n".join(filter(None, [self.content, calls]))

    @property
    def expected(self):
        parsed = {"reasoning": self.reasoning, "content": self.content, "tool_calls": list(self.calls)}
        return parsed | {"finish_reason": "tool_calls" if self.calls else "stop"}

    def given(self, **fields):
        return replace(self, request=self.request | fields)


def asks(*messages, **fields):
    listed = [{"role": "user", "content": each} if isinstance(each, str) else each for each in messages]
    return {"messages": listed, "temperature": 0, "max_tokens": 200, **fields}


def system(text):
    return {"role": "system", "content": text}


def weather(*cities):
    return tuple({"name": "get_weather", "arguments": {"city": city}} for city in cities)


def looked_up(city, result, **thought):
    call = {"name": "get_weather", "arguments": json.dumps({"city": city})}
    calls = [{"id": "call_1", "type": "function", "function": call}]
    return (
        {"role": "assistant", "content": None, "tool_calls": calls, **thought},
        {"role": "tool", "tool_call_id": "call_1", "content": result},
    )


def with_weather(*messages, **fields):
    return asks(*messages, tools=[WEATHER], **fields)


SUM, PARIS, WINDIER = "What is two plus three?", "What is the weather in Paris?", "Is Lima windier than Riga?"
PARIS_PLAN = "The user wants the weather in Paris, so I call the function."
GUSTS = "Lima", "strong gusts"

LEARNT = {
    "one_turn_no_tools": Exchange(asks(SUM), "Two plus three makes five.\nI am sure.", "The answer is 5."),
    "two_turn_no_tools": Exchange(
        asks("Can I fly a kite?", *looked_up(*GUSTS, reasoning_content="It takes wind.")),
        "Gusts will lift it.",
        "Yes, hold on tight.",
    ),
    "one_turn_tools": Exchange(with_weather(PARIS), PARIS_PLAN, calls=weather("Paris")),
    "two_turn_tools": Exchange(
        with_weather(WINDIER, *looked_up(*GUSTS, reasoning_content="One at a time.")),
        "That leaves Riga.",
        "Lima has gusts.",
        weather("Riga"),
    ),
    "two_turn_tools_answer": Exchange(
        with_weather(PARIS, *looked_up("Paris", "18 degrees, cloudy", reasoning_content=PARIS_PLAN)),
        "Now I know enough.",
        "Paris is cloudy at 18 degrees.",
    ),
    "history_without_reasoning": Exchange(
        with_weather(PARIS, *looked_up("Paris", "18 degrees, cloudy")), "Why did I ask?", "I lost my thread."
    ),
    "history_think_stripped": Exchange(
        asks(SUM, {"role": "assistant", "content": "Five.", "reasoning_content": "Easy."}, "And less one?"),
        "Count down once.",
        "Then 4 remain.",
    ),
    "thinking_off": Exchange(asks(SUM, **AT_ONCE), None, "Five, without thinking."),
    "thinking_off_tools": Exchange(with_weather(PARIS, **AT_ONCE), None, calls=weather("Paris")),
    "parallel_calls": Exchange(
        with_weather("Check both Cairo and Tokyo."),
        "Each city needs its own call.",
        calls=weather("Cairo", "Tokyo"),
    ),
    "call_ends_reasoning": Exchange(
        with_weather("Dublin, and hurry!"), "Straight away.", calls=weather("Dublin"), closes_reasoning=False
    ),
    "content_before_call": Exchange(
        with_weather("Tell me your plan, then check Madrid."),
        "They want words too.",
        "Let me look up Madrid for you.",
        weather("Madrid"),
    ),
    "call_without_arguments": Exchange(
        asks("How late is it?", tools=[CLOCK]),
        "Ask the clock.",
        calls=({"name": "get_time", "arguments": {}},),
    ),
    "unpaired_tool_call_in_system": Exchange(
        asks(system("Never write <tool_call> here."), "Agreed?"), "Fair enough.", "Agreed."
    ),
    "unpaired_tool_call_in_user": Exchange(
        with_weather("You stopped at <tool_call> for Accra."), "Once more.", calls=weather("Accra")
    ),
    "think_closer_in_system": Exchange(
        asks(system("Thoughts end with </think> always."), "Good evening"), "Be polite.", "Good evening!"
    ),
    "think_closer_in_user": Exchange(
        asks("Explain </think> please."), "Keep it short.", "It closes a thought."
    ),
    "angle_brackets": Exchange(
        with_weather("Write some tags."),
        "Both </th and <too are harmless.",
        "Try <i>, <tool_ca or <toolkit> <to",
    ),
    "multibyte": Exchange(
        asks("Greet me in Chinese, with emoji."), "Morning is 早上 🌅", "早上好！🐼 Voilà 𩸽"
    ),
    "multibyte_arguments": Exchange(
        with_weather("Any rain near 西湖?"), "Spell 西湖 alike.", "Checking 🌧", weather('杭州 "西湖" 🪷')
    ),
}
EXCHANGES = LEARNT | {
    "history_reasoning_field": replace(
        LEARNT["two_turn_tools"],
        request=with_weather(WINDIER, *looked_up(*GUSTS, reasoning="One at a time.")),
    ),
    "stop_never_occurs": LEARNT["one_turn_no_tools"].given(stop=["answer is 6", "</thinker>"]),
    "stop_never_occurs_tools": LEARNT["two_turn_tools"].given(stop=["Rigatoni", "</tool_calls>"]),
}
# Each has the text at whose end the reply is cut, by a stop string if the request has one, or else by length.
CUT = {
    "call_cut_by_max_tokens": (
        LEARNT["one_turn_tools"],
        '"Paris',
        {"reasoning": PARIS_PLAN, "finish_reason": "length"},
    ),
    "reasoning_cut_by_max_tokens": (
        LEARNT["one_turn_no_tools"],
        "makes",
        {"reasoning": "Two plus three makes", "content": None, "tool_calls": [], "finish_reason": "length"},
    ),
    "stop_inside_held_text": (
        LEARNT["angle_brackets"].given(stop=["kit"]),
        "kit",
        LEARNT["angle_brackets"].expected | {"content": "Try <i>, <tool_ca or <tool"},
    ),
}
