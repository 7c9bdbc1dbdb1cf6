"""The server, with another server's LLM between a toy recogniser and a toy voice."""

from contextlib import closing

import numpy as np
import pytest
from fastapi.testclient import TestClient

from antiphon.executor.client import WorkerClient
from antiphon.protocol.config import EngineConfig
from antiphon.server.app import build_app
from antiphon.server.realtime.input import microphone
from antiphon.server.service import Service
from tests.models.test_tasks import played, toys  # noqa: F401
from tests.realtime.line import MANUAL, RATE, Line, encoded, of, pcm, said, silence
from tests.server.served import HELLO, refusal, start, wait_until
from tests.toys.tones import SECONDS, sounded
from tests.upstream import STALL, Upstream, chunk, saying, usage

# ruff: noqa: F811
WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}}


@pytest.fixture(scope="module")
def upstream():
    with Upstream(sees=True) as upstream:
        yield upstream


@pytest.fixture(scope="module")
def server(toys, upstream):
    parts = "--asr-model", toys / "recogniser", "--tts-model", toys / "voice", "--kernels", "torch"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ANTIPHON_TEXT_MODEL_KEY", "theirs")
        with start(toys, "--text-model-url", upstream.url, *parts) as served:
            yield served
            served.wait_until_idle()
            assert served.new_output() == "" and "theirs" not in served.greeting
    assert upstream.keys == {"Bearer theirs"}  # Never the client's own


def test_usage_passes_through_chat_responses_and_the_metrics(server, upstream):
    before = server.metrics()
    upstream.scripts += [[*saying("Two words"), usage(31, 5)]] * 2
    reply = server.client.chat.completions.create(model="gpt-4o", messages=HELLO)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens, reply.usage.total_tokens) == (
        "Two words",
        31,
        36,
    )
    response = server.client.responses.create(model="gpt-4o", input="Hi")
    assert (response.output_text, response.usage.input_tokens, response.usage.output_tokens) == (
        "Two words",
        31,
        5,
    )
    names = "vllm:prompt_tokens_total", "vllm:generation_tokens_total"
    assert [server.metrics()[name] - before[name] for name in names] == [62, 10]
    assert refusal(server.chat(return_token_ids=True))["param"] == "return_token_ids"


def test_a_tool_is_called_and_no_reasoning_is_spoken(server, upstream):
    call = {"index": 0, "id": "a", "function": {"name": "weather", "arguments": "{}"}}
    upstream.scripts += (
        [chunk(reasoning="Look."), chunk("tool_calls", tool_calls=[call])],
        saying("<think>So.</think>Rain."),
    )
    with Line(server) as line:
        line.update(MANUAL, tools=[WEATHER])
        line.add("Weather?")
        asked = line.respond()
        [made] = asked[-1]["response"]["output"]
        line.send(
            "conversation.item.create",
            item={"type": "function_call_output", "call_id": made["call_id"], "output": "Wet"},
        )
        answer = line.respond()
    assert (played(asked), played(answer), said(answer)) == ("", "Rain.", "Rain.")
    assert [each["role"] for each in upstream.bodies[-1]["messages"]] == ["user", "assistant", "tool"]
    assert answer[-1]["response"]["usage"]["input_tokens"] == 10


def test_the_words_before_a_tool_call_are_spoken_while_it_is_written(server, upstream):
    begun = chunk(tool_calls=[{"index": 0, "id": "a", "function": {"name": "weather"}}])
    upstream.scripts.append([chunk(content="Ok."), begun, STALL])
    with Line(server) as line:
        line.add("Weather?")
        line.send("response.create", response={"tools": [WEATHER]})
        assert played(line.until("audio.delta")).startswith("Ok")


def test_an_interruption_closes_the_stream_and_keeps_only_what_was_heard(server, upstream):
    first = "This was heard in full. "
    server.wait_until_idle()
    upstream.hung_up.clear()
    upstream.scripts.append([chunk(content=first), chunk(content="This was not heard. And"), STALL])
    with Line(server) as line:
        line.update(MANUAL)
        line.add("Talk.")
        line.send("response.create")
        events = line.until("audio.delta")
        while len(played(events)) <= len(first):
            events += line.until("audio.delta")
        heard = round(1000 * SECONDS * len(first.strip()))
        line.send(
            "conversation.item.truncate", item_id=events[-1]["item_id"], content_index=0, audio_end_ms=heard
        )
        line.until("truncated")
        assert upstream.hung_up.wait(30)
        line.add("Go on.")
        line.respond()
    assert upstream.bodies[-1]["messages"][1]["content"].strip() == first.strip()


def test_a_failure_ends_one_response_and_a_full_context_forgets_old_turns(server, upstream):
    full = 400, {"error": {"message": "This model's maximum context length is 9 tokens."}}
    with Line(server) as line:
        line.update(MANUAL)
        line.add("First")
        upstream.scripts.append((500, {"error": "Out of memory"}))
        failed = line.respond()[-1]["response"]
        assert (
            failed["status"] == "failed" and "Out of memory" in failed["status_details"]["error"]["message"]
        )
        assert said(line.respond()) == "OK."
        line.add("Second")
        upstream.scripts.append(full)
        assert said(answer := line.respond()) == "OK." and of(answer, "item.deleted")
    assert upstream.bodies[-1]["messages"] == [{"role": "user", "content": "Second"}]


def test_work_begun_ahead_is_bounded_and_counted(toys, monkeypatch):
    def loudness(samples):
        return (np.abs(samples.reshape(-1, microphone.FRAME)).max(1) > 0.1).astype(np.float32)

    monkeypatch.setattr(microphone, "VoiceActivity", lambda: loudness)
    parts = {"asr_model": str(toys / "recogniser"), "tts_model": "none", "kernels": "torch"}
    with (
        Upstream(sees=True) as upstream,
        closing(WorkerClient(EngineConfig(text_model_url=upstream.url, **parts))) as worker,
    ):
        worker.ready.result(120)
        upstream.bodies.clear()
        client = TestClient(build_app(Service(worker)))
        with client.websocket_connect("/v1/realtime") as socket:

            def send(samples):
                socket.send_json({"type": "input_audio_buffer.append", "audio": encoded(pcm(samples))})

            def until(kind):
                while not socket.receive_json()["type"].endswith(kind):
                    pass

            session = {"audio": {"input": {"transcription": {"model": "whisper-1"}}}}
            socket.send_json({"type": "session.update", "session": session})
            for count, word in enumerate(["one", "two", "six", "ten", "end"], 1):
                send(np.concatenate([sounded(word, RATE), silence(0.2)]))
                until("transcription.delta")
                send(silence(0.1))
                wait_until(lambda count=count: len(upstream.bodies) == min(count, 2))
            send(silence(0.5))
            until("response.done")
        metrics = client.get("/metrics").text
    asked = [body["messages"][-1]["content"] for body in upstream.bodies]
    assert asked == ["one", "one two", "one two six ten end"]
    counts = {
        line.partition("{")[0]: float(line.split()[-1]) for line in metrics.splitlines() if line[0] != "#"
    }
    assert (counts["antiphon:answers_ahead_total"], counts["antiphon:answers_ahead_used_total"]) == (2, 0)
