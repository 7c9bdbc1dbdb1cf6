"""The routes about the server itself, and clients that leave or stall."""

import json
import socket
import struct

import openai
import pytest

from benchmarks.harness.server import resident_bytes
from tests.server.served import HELLO, checked, refusal, token, wait_until

# Far more than the sockets between a server and its client can hold.
FLOOD = {"n": 32, "max_tokens": 480, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
STORY = "Once upon a time, there was a dog. " * 200


def send(served, path, body, missing_bytes=0):
    """A request whose reply nobody has read yet."""
    host, port = served.url.removeprefix("http://").split(":")
    connection, content = socket.create_connection((host, int(port)), 60), json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: {host}\r\nContent-Length: {len(content) + missing_bytes}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


def test_models(tiny):
    assert [checked(model).id for model in tiny.client.models.list()] == ["tiny", "a/b"]
    assert tiny.client.models.retrieve("a/b").max_model_len == 512
    with pytest.raises(openai.NotFoundError) as caught:
        tiny.client.chat.completions.create(model="llama", messages=HELLO)
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


@pytest.mark.parametrize("name", [None, "a/b", "gpt-4o-mini", "gpt-realtime", "o3", "whisper-1", "tts-1-hd"])
def test_stock_names_mean_the_served_model(tiny, name):
    assert tiny.chat(model=name, max_tokens=1).json()["model"] == "tiny"


def test_health_and_unknown_routes(tiny):
    assert tiny.http.get("/health").json() == {"status": "healthy"}
    assert tiny.http.head("/health").status_code == 200
    assert refusal(tiny.http.post("/v1/embeddings"), 404)["code"] == "not_found"
    assert "GET /v1/completions" in refusal(tiny.http.get("/v1/completions"), 405)["message"]


def test_other_sites_pages_are_refused_on_every_route(tiny):
    port = tiny.url.rpartition(":")[2]
    for headers in ({"Origin": "https://other.example"}, {"Host": f"rebound.example:{port}"}):
        for method, path in (("POST", "/v1/chat/completions"), ("GET", "/v1/models"), ("GET", "/metrics")):
            assert (
                refusal(tiny.http.request(method, path, headers=headers), 403)["code"] == "origin_not_allowed"
            )
    for path, headers in (
        ("/v1/models", {"Origin": "vscode-webview://a"}),
        ("/v1/models", {"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}),
        ("/page/main.js", {"Origin": "http://proxy.example"}),
        ("/health", {"Host": f"sidecar.example:{port}"}),
    ):
        assert tiny.http.get(path, headers=headers).status_code == 200
    for host in (
        "proxy.example",
        f"a.svc.:{port}",
        f"localhost:{port}",
        f"[::1]:{port}",
        f"host.docker.internal:{port}",
    ):
        assert tiny.http.get("/v1/models", headers={"Host": host}).status_code == 200


def test_metrics_count_what_was_served(tiny):
    before = tiny.metrics()
    tiny.chat(n=2, max_tokens=5, logit_bias={token("a"): 100})
    tiny.chat(max_tokens=9999)
    after = tiny.metrics()
    expected = {
        "vllm:prompt_tokens_total": 24,
        "vllm:generation_tokens_total": 10,
        "vllm:request_success_total": 2,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:inter_token_latency_seconds_count": 8,
        "vllm:e2e_request_latency_seconds_count": 1,
        "vllm_omni:requests_failed_total": 1,
    }
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected


def hang_up_midway(served, path, body):
    finished = served.metrics()["vllm:e2e_request_latency_seconds_count"]
    with send(served, path, body):
        wait_until(lambda: served.metrics()["antiphon:open_streams"])
    served.wait_until_idle()
    assert served.metrics()["vllm:e2e_request_latency_seconds_count"] == finished


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_stops_writing(tiny, stream):
    hang_up_midway(tiny, "/v1/chat/completions", FLOOD | {"messages": HELLO, "stream": stream})
    batch = {"prompt": ["a", "b"], "logprobs": 20, "top_logprobs": None, "stream": stream}
    hang_up_midway(tiny, "/v1/completions", FLOOD | batch)


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_stops_speaking(cascade, stream):
    hang_up_midway(cascade, "/v1/audio/speech", {"input": STORY, "stream": stream})
    spoken = {"messages": HELLO, "audio": {"voice": "alloy"}, "min_tokens": 900, "stream": stream}
    hang_up_midway(cascade, "/v1/chat/completions", spoken)


def test_hanging_up_after_the_first_audio(cascade):
    body = {"messages": HELLO, "audio": {"voice": "alloy"}, "min_tokens": 900, "stream": True, "seed": 0}
    for _ in range(5):
        with cascade.http.stream("POST", "/v1/chat/completions", json=body) as reply:
            assert any('"data":' in line for line in reply.iter_lines())


def test_many_abrupt_hang_ups(tiny):
    for count in range(200):
        body = FLOOD | {"messages": HELLO, "stream": True, "n": 16}
        with send(tiny, "/v1/chat/completions", body, missing_bytes=count % 4 == 0) as connection:
            if count % 2:  # A reset, as from a client that was killed
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            if count % 4:
                connection.recv(1)


def test_a_client_that_stops_reading_holds_up_no_one(tiny):
    def others_are_answered_and_it_has_stalled():
        before = tiny.metrics()["vllm:generation_tokens_total"]
        assert tiny.chat(max_tokens=200, ignore_eos=True).json()["usage"]["completion_tokens"] == 200
        return tiny.metrics()["vllm:generation_tokens_total"] == before + 200

    with send(tiny, "/v1/chat/completions", FLOOD | {"messages": HELLO, "stream": True}) as connection:
        connection.recv(1)
        wait_until(others_are_answered_and_it_has_stalled)
        assert tiny.metrics()["vllm:num_requests_running"] == 1


@pytest.mark.slow
def test_memory_levels_off_over_200_hang_ups_after_the_first_audio(thinker):
    body = {"input": STORY[:200], "stream": True}

    def hang_up(times):
        for _ in range(times):
            with thinker.http.stream("POST", "/v1/audio/speech", json=body) as reply:
                assert "speech.audio.delta" in next(reply.iter_lines())
        thinker.wait_until_idle()
        return resident_bytes(thinker.process)

    warm = hang_up(50)
    assert hang_up(150) - warm < 20e6
    assert thinker.new_output() == ""
