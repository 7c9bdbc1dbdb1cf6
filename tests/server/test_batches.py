"""The batch routes, and the socket that reads text aloud as it comes."""

import base64
import json

import pytest
from websockets.exceptions import ConnectionClosedOK
from websockets.sync.client import connect

from tests.server.served import HELLO, SENTENCE, refusal, wait_until

OTHER = [{"role": "user", "content": "Something else"}]


def test_a_batch_of_chats_equals_each_alone(tiny):
    settings = {"temperature": 0, "max_tokens": 4, "return_token_ids": True}
    batch = tiny.http.post("/v1/chat/completions/batch", json={"messages": [HELLO, OTHER], **settings}).json()
    alone = [tiny.chat(messages, **settings).json() for messages in (HELLO, OTHER)]
    assert batch["choices"] == [each["choices"][0] | {"index": index} for index, each in enumerate(alone)]
    assert batch["usage"]["total_tokens"] == sum(each["usage"]["total_tokens"] for each in alone)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": HELLO}, "list of conversations"),
        ({"messages": []}, "list of conversations"),
        ({"messages": [HELLO] * 129}, "128"),
        ({"messages": [HELLO], "n": 2}, "one whole answer"),
        ({"messages": [HELLO], "stream": True}, "one whole answer"),
        (
            {"messages": [HELLO, [{"role": "user", "content": "x" * 600}]], "ignore_eos": True},
            "Conversation 1",
        ),
    ],
)
def test_a_bad_batch_of_chats(tiny, fields, cause):
    assert cause in refusal(tiny.http.post("/v1/chat/completions/batch", json=fields))["message"]


def test_items_of_speech_fail_alone(cascade):
    items = [
        {"input": "One."},
        {"input": "Two.", "speaker": "nobody"},
        {"input": "Two.", "response_format": "pcm"},
        {},
    ]
    batch = cascade.http.post(
        "/v1/audio/speech/batch", json={"items": items, "seed": 0, "voice": "alloy"}
    ).json()
    assert (batch["total"], batch["succeeded"], batch["failed"]) == (4, 2, 2)
    first, unknown, second, empty = batch["results"]
    assert (base64.b64decode(first["audio_data"]), first["media_type"]) == (cascade.say("One."), "audio/wav")
    assert base64.b64decode(second["audio_data"]) == cascade.say("Two.", "pcm")
    assert "nobody" in unknown["error"] and "items.3.input" in empty["error"] and empty["index"] == 3
    too_many = cascade.http.post("/v1/audio/speech/batch", json={"items": items * 9})
    assert "--tts-batch-max-items" in refusal(too_many)["message"]


class Line:
    def __init__(self, socket):
        self.socket = socket

    def send(self, kind, **fields):
        self.socket.send(json.dumps({"type": kind, **fields}))

    def until(self, kind):
        """The events, and the audio between them."""
        events, audio = [], b""
        while not events or events[-1]["type"] != kind:
            if isinstance(message := self.socket.recv(60), bytes):
                audio += message
            else:
                events.append(json.loads(message))
        return events, audio


def dial(served):
    return connect(served.url.replace("http", "ws") + "/v1/audio/speech/stream", proxy=None, max_size=None)


def test_text_is_read_aloud_as_it_comes(cascade):
    with dial(cascade) as socket:
        line = Line(socket)
        line.send(
            "session.config", split_granularity="sentence", stream_audio=True, response_format="pcm", seed=0
        )
        for text in "Dr. Li has 3", ".", "5.", " Go":
            line.send("input.text", text=text)
        (start, done), audio = line.until("audio.done")
        assert start["sentence_text"] == "Dr. Li has 3.5." and audio == cascade.say("Dr. Li has 3.5.", "pcm")
        assert (done["total_bytes"], done["error"]) == (len(audio), False)
        for bad in {"kind": "session.config"}, {"kind": "input.text", "text": 5}, {"kind": "other"}:
            line.send(**bad)
            assert len(line.until("error")[0]) == 1
        line.send("input.done")
        (start, _, done), _ = line.until("session.done")
        assert (start["sentence_text"], start["sentence_index"], done["total_sentences"]) == ("Go", 1, 2)
        line.send("session.config", seed=0)
        line.send("input.text", text="One. Two.")
        line.send("input.done")
        line.send("session.close")
        (start, *_), audio = line.until("session.done")
        assert (start["utterance_index"], start["sentence_index"], audio) == (1, 0, cascade.say("One. Two."))
        with pytest.raises(ConnectionClosedOK):
            socket.recv(60)


@pytest.mark.parametrize(
    ("kind", "cause"), [("session.config", "cannot speak"), ("input.done", "first message")]
)
def test_a_bad_opening_closes_the_socket(tiny, kind, cause):
    with dial(tiny) as socket:
        Line(socket).send(kind)
        assert cause in json.loads(socket.recv(60))["message"]
        with pytest.raises(ConnectionClosedOK):
            socket.recv(60)


def test_a_hang_up_stops_the_speech(cascade):
    finished = cascade.metrics()["vllm_omni:e2e_request_latency_s_count"]
    with dial(cascade) as socket:
        line = Line(socket)
        line.send("session.config")
        line.send("input.text", text=f"{SENTENCE} " * 300)
        line.send("input.done")
        wait_until(lambda: cascade.metrics()["vllm_omni:num_requests_running"])
    cascade.wait_until_idle()
    after = cascade.metrics()
    assert (after["vllm_omni:e2e_request_latency_s_count"], after["antiphon:conversations"]) == (finished, 0)
