"""A running server, and what a client needs to talk to it."""

import base64
import contextlib
import io
import json
import os
import re
import time
import wave

import httpx
import numpy as np
import openai
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness.server import serve

HELLO = [{"role": "user", "content": "Hello"}]
SENTENCE = "The weather is lovely in the garden today."
BUSY = ("vllm:num_requests_running", "vllm:kv_cache_usage_perc", "antiphon:open_streams")


class Served:
    def __init__(self, server, log):
        self.process, self.url, self._log = server.process, server.url, log
        self.http = httpx.Client(base_url=server.url, timeout=120, trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{server.url}/v1",
            api_key="unused",
            max_retries=0,
            timeout=120,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        wait_until(lambda: "Try:" in log.read_text())
        self.greeting, self._read = log.read_text(), log.stat().st_size

    def new_output(self):
        """What the server has printed since it was ready, or since the last call."""
        output = self._log.read_bytes()[self._read :]
        self._read += len(output)
        return output.decode()

    def chat(self, messages=HELLO, **fields):
        return self.http.post("/v1/chat/completions", json={"messages": messages, **fields})

    def answer(self, *parts, **fields):
        """A greedy text reply to one message."""
        settings = {"temperature": 0, "max_tokens": 24, "modalities": ["text"], "return_token_ids": True}
        return self.chat([{"role": "user", "content": list(parts)}], **settings | fields)

    def say(self, text, format="wav", **fields):
        body = {"input": text, "response_format": format, "seed": 0, **fields}
        return self.http.post("/v1/audio/speech", json=body).raise_for_status().content

    def upload(self, data, name="a.wav", kind="audio/wav", **fields):
        return self.http.post("/v1/audio/transcriptions", files={"file": (name, data, kind)}, data=fields)

    def hear(self, data, *names):
        return words(self.upload(data, *names, language="en").raise_for_status().json()["text"])

    def metrics(self):
        totals = {}
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for sample in family.samples:
                totals[sample.name] = totals.get(sample.name, 0) + sample.value
        return totals

    def wait_until_idle(self):
        """Every test ends with this, so it parses only the lines that it needs."""

        def is_idle():
            lines = [line for line in self.http.get("/metrics").text.splitlines() if line.startswith(BUSY)]
            assert len(lines) >= len(BUSY)
            return not any(float(line.rpartition(" ")[2]) for line in lines)

        wait_until(is_idle)


@contextlib.contextmanager
def start(folder, *args):
    log = folder / "server.log"
    with contextlib.ExitStack() as stack:
        with log.open("w") as file, contextlib.redirect_stderr(file):  # The server inherits both.
            original = os.dup(2)
            os.dup2(file.fileno(), 2)
            try:
                server = stack.enter_context(serve(*map(str, args), "--disable-uvicorn-access-log"))
            except RuntimeError as error:
                raise RuntimeError(log.read_text()) from error
            finally:
                os.dup2(original, 2)
                os.close(original)
        served = Served(server, log)
        with served.http, served.client:
            yield served


def wait_until(condition):
    deadline = time.monotonic() + 60  # Only so that a failure ends.
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def checked(reply):
    """The SDK builds its objects without validating them."""
    return type(reply).model_validate(reply.to_dict(warnings=False))


def events(response):
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    lines = [block.removeprefix("data: ") for block in response.text.split("\n\n") if block]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def refusal(response, status=400):
    assert response.status_code == status, response.text[:500]
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def words(text):
    return re.findall(r"[\w']+", text.lower())


def token(character):
    """The tiny tokenizer's id for a printable ASCII character."""
    return ord(character) - 30


def text_part(text):
    return {"type": "text", "text": text}


def url_part(kind, source):
    if isinstance(source, bytes):
        source = f"data:application/octet-stream;base64,{base64.b64encode(source).decode()}"
    return {"type": f"{kind}_url", f"{kind}_url": {"url": source}}


def read_wav(data, rate=24_000):
    """The samples, after checking that the header tells the truth."""
    with wave.open(io.BytesIO(data)) as file:
        assert (file.getframerate(), file.getnchannels(), file.getsampwidth()) == (rate, 1, 2)
        assert len(data) == 44 + 2 * file.getnframes()
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768


def restarts(client):
    return sum(replica.supervisor.restarts for replica in client._replicas)
