"""An LLM that knows the caller's script, for a quick run that does not depend on a model's choices."""

import json
import threading

from tests.upstream import Upstream, chunk, saying

STORY = (
    "A small cat lived by the sea. Every morning she watched the boats go out. One day she jumped aboard. "
)
ENDING = "She sailed to an island, and found a house there. She lived in it happily for many years."


def answer(body):
    last = body["messages"][-1]
    words = str(last["content"]).lower()
    if last["role"] == "tool":
        return saying(last["content"].strip('"'))
    if "weather" in words and body.get("tools"):
        city = "London" if "london" in words else "Paris"
        function = {"name": "get_weather", "arguments": json.dumps({"city": city})}
        return [chunk("tool_calls", tool_calls=[{"index": 0, "id": "a", "function": function}])]
    if "story" in words:
        return saying(STORY, ENDING)
    return saying("It is Rome." if "italy" in words else "Pardon?")


if __name__ == "__main__":
    with Upstream(sees=True, usual=answer) as upstream:
        print(f"antiphon serve --text-model-url {upstream.url}", flush=True)
        threading.Event().wait()
