"""A chat reply, gathered alike from a whole response and from a stream."""

import json
from dataclasses import dataclass, field

from tests.server.served import events


@dataclass
class Reply:
    prompt: list
    usage: dict
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)  # Each a name and its arguments
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    finish_reason: str | None = None

    def add(self, choice, message):
        assert message.get("reasoning") == message.get("reasoning_content")
        self.reasoning += message.get("reasoning") or ""
        self.content += message.get("content") or ""
        self.tokens += choice.get("token_ids", [])
        self.logprobs += [bytes(each["bytes"]) for each in (choice["logprobs"] or {}).get("content", [])]
        self.finish_reason = choice["finish_reason"]
        for call in message.get("tool_calls", []):
            assert ("id" in call) == ("type" in call) == ("name" in call["function"])
            if "id" in call:
                self.calls.append([call["function"]["name"], ""])
            assert call.get("index", len(self.calls) - 1) == len(self.calls) - 1
            self.calls[-1][1] += call["function"]["arguments"]

    @property
    def reasoning_tokens(self):
        return self.usage["completion_tokens_details"]["reasoning_tokens"]

    def summary(self, key):
        if key == "tool_calls":
            return [{"name": name, "arguments": json.loads(arguments)} for name, arguments in self.calls]
        return getattr(self, key) or None


def both_ways(server, **body):
    """The reply, after checking that it is the same streamed and whole."""
    body |= {"return_token_ids": True}
    response = server.chat(**body)
    assert response.status_code == 200, response.text
    answer = response.json()
    *chunks, last, _ = events(server.chat(**body, stream=True, stream_options={"include_usage": True}))
    whole, streamed = (
        Reply(head["prompt_token_ids"], tail["usage"] | {"prompt_tokens_details": None})
        for head, tail in ((answer, answer), (chunks[0], last))
    )
    whole.add(answer["choices"][0], answer["choices"][0]["message"])
    for chunk in chunks:
        streamed.add(chunk["choices"][0], chunk["choices"][0]["delta"])
    assert whole == streamed
    return whole
