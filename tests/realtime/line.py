"""A Realtime client that checks every event it receives against the SDK's types."""

import base64
import json
from contextlib import suppress
from functools import cache

import numpy as np
import pytest
from openai.types.beta.realtime import RealtimeServerEvent as BetaEvent
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from websockets.exceptions import ConnectionClosed, ConnectionClosedOK
from websockets.sync.client import connect

from tests.server.served import read_wav

RATE = 24_000
GA, BETA = TypeAdapter(RealtimeServerEvent), TypeAdapter(BetaEvent)
TEXT = {"output_modalities": ["text"]}
MANUAL = {"audio": {"input": {"turn_detection": None}}}


def socket_url(served, query=""):
    return served.url.replace("http", "ws", 1) + "/v1/realtime" + query


def signed(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


def message(*parts, role="user"):
    kind = "output_text" if role == "assistant" else "input_text"
    content = [{"type": kind, "text": part} if isinstance(part, str) else part for part in parts]
    return {"type": "message", "role": role, "content": content}


def pcm(samples):
    return (np.clip(samples, -1, 0.999) * 32768).astype("<i2").tobytes()


def encoded(data):
    return base64.b64encode(data).decode()


def silence(seconds, rate=RATE):
    return np.zeros(int(seconds * rate), np.float32)


def speech(served, text, rate=RATE):
    return read_wav(_recording(served, text, rate), rate)


@cache
def _recording(served, text, rate):
    return served.say(text, sample_rate=rate)


def kinds(events):
    """The types in order, with no deltas."""
    return [event["type"] for event in events if not event["type"].endswith(".delta")]


def of(events, kind):
    return [event for event in events if event["type"].endswith(kind)]


def sound(events):
    return b"".join(base64.b64decode(event["delta"]) for event in of(events, "audio.delta"))


def said(events):
    """The answer's text, by its deltas."""
    deltas = of(events, "text.delta") + of(events, "transcript.delta")
    return "".join(event["delta"] for event in deltas)


class Line:
    def __init__(self, served, query="", beta=False, key=None, **options):
        headers = ({"OpenAI-Beta": "realtime=v1"} if beta else {}) | signed(key)
        opening = connect(socket_url(served, query), additional_headers=headers, proxy=None, **options)
        self.socket = opening.__enter__()
        self.types = BETA if beta or "beta" in str(options.get("subprotocols")) else GA
        self.first = self.read()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, kind, /, **fields):
        self.socket.send(json.dumps({"type": kind, **fields}))

    def read(self):
        event = json.loads(self.socket.recv(60))  # The limit is only so that a failure ends.
        if self.types:
            self.types.validate_python(event, strict=True)
        return event

    def until(self, kind):
        """The events up to one whose type ends so. An error that was not asked for fails the test."""
        events = [self.read()]
        while not events[-1]["type"].endswith(kind):
            assert events[-1]["type"] != "error", events[-1]
            events.append(self.read())
        return events

    def update(self, *patches, **session):
        for patch in (*patches, session):
            self.send("session.update", session=patch)
            shown = self.until("session.updated")[-1]["session"]
        return shown

    def settle(self):
        """Whatever comes before the server has obeyed all that was sent."""
        self.send("session.update", session={})
        return self.until("session.updated")[:-1]

    def refusal(self, kind, /, **fields):
        self.send(kind, event_id="mine", **fields)
        error = self.until("error")[-1]["error"]
        assert error["event_id"] == "mine"
        return error

    def append(self, data, size=4800):
        data = data if isinstance(data, bytes) else pcm(data)
        for start in range(0, len(data), size):
            self.send("input_audio_buffer.append", audio=encoded(data[start : start + size]))

    def add(self, *parts, role="user", **fields):
        self.send("conversation.item.create", item=message(*parts, role=role), **fields)
        return self.until("item.created" if self.types is BETA else "item.done")[-1]["item"]["id"]

    def respond(self, **response):
        self.send("response.create", response=response)
        return self.until("response.done")

    def item(self, item_id):
        self.send("conversation.item.retrieve", item_id=item_id)
        return self.until("retrieved")[-1]["item"]


class Duplex(Line):
    """vLLM-Omni's client, which opens with its first event."""

    def __init__(self, served, opening=None, key=None, **session):
        url = socket_url(served, "?duplex=1&model=gpt-realtime&autostart=0")
        connecting = connect(url, additional_headers=signed(key), proxy=None, max_queue=None)
        self.socket, self.types, self.seen = connecting.__enter__(), None, []
        session["extra_body"] = {"auto_response": True} | session.get("extra_body", {})
        self.socket.send(
            json.dumps(opening or {"type": "session.update", "session": {"temperature": 0} | session})
        )
        self.first = self.read()

    def __exit__(self, *_):
        """Otherwise the server would wait for this client to come back."""
        with suppress(ConnectionClosed):
            self.send("session.close")
            while self.read()["type"] != "session.closed":
                pass
        self.socket.close()

    def read(self):
        self.seen.append(super().read())
        return self.seen[-1]

    def units(self, count):
        """Each unit's text, or None where the model listened."""
        texts = []
        while len(texts) < count:
            event = self.read()
            assert event["type"] != "error", event
            if event["type"].endswith(("text.delta", "transcript.delta", "response.listen")):
                texts.append(event.get("delta"))
        return texts

    def hang_up(self):
        self.send("session.close")
        self.until("session.closed")
        with pytest.raises(ConnectionClosedOK):
            self.read()
        assert len(of(self.seen, "response.created")) == len(of(self.seen, "response.done"))
