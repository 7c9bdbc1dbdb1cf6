"""Who may connect, how many, and for how long."""

from unittest.mock import Mock

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from antiphon.cli.serve import _greeting
from antiphon.protocol.errors import LoadError
from antiphon.server.conventions import OPENAI
from antiphon.server.middleware.origins import read_origin
from antiphon.server.webrtc.peer import read_stun_server
from benchmarks.harness.server import resident_bytes
from tests.realtime.line import Line
from tests.server.served import start, wait_until

FRIEND = "https://friend.example"


@pytest.fixture(scope="module")
def tight(tiny_llama, tmp_path_factory):
    flags = f"--max-conversations 2 --max-idle-seconds 3 --allowed-origins {FRIEND.upper()}:443/"
    with start(tmp_path_factory.mktemp("tight"), tiny_llama, *flags.split()) as served:
        yield served


def closing(line):
    with pytest.raises(ConnectionClosed) as closed:
        line.read()
    return closed.value.rcvd


def test_origins(tiny, tight):
    for served, origin in ((tiny, None), (tiny, tiny.url), (tight, FRIEND)):
        with Line(served, origin=origin) as line:
            assert line.first["type"] == "session.created"
    for served, origin in ((tiny, FRIEND), (tiny, "null"), (tiny, tight.url), (tight, FRIEND + ".org")):
        with pytest.raises(InvalidStatus, match="403"):
            Line(served, origin=origin)
    for served, expected in ((tight, FRIEND), (tiny, None)):
        headers = {"Origin": FRIEND, "Access-Control-Request-Method": "POST"}
        reply = served.http.options("/v1/chat/completions", headers=headers)
        assert reply.headers.get("access-control-allow-origin") == expected
    with pytest.raises(LoadError, match="--allowed-origins"):
        read_origin("friend.example")


@pytest.mark.parametrize(
    ("origin", "status"),
    [
        ("http://rebound.example:8000", 403),
        ("http://localhost.rebound.example", 403),
        ("http://127.0.0.1.rebound.example", 403),
        ("http://localhost:9000", 200),
        ("http://[::1]:9000", 200),
        ("https://proxy.example", 200),
    ],
)
def test_a_name_that_merely_points_at_loopback_is_not_ours(tiny, origin, status):
    headers = {"Origin": origin, "Host": origin.partition("://")[2]}
    assert tiny.http.post("/v1/realtime/client_secrets", headers=headers).status_code == status


def test_a_browser_gets_its_subprotocol_and_may_choose_beta_by_one(tiny):
    offered = ["openai-insecure-api-key.unused", "realtime", "openai-beta.realtime-v1"]
    with Line(tiny, subprotocols=offered[:2]) as line:
        assert (line.socket.subprotocol, line.first["session"]["type"]) == ("realtime", "realtime")
    with Line(tiny, subprotocols=offered) as line:
        assert line.first["session"]["modalities"] == ["text"]


def test_an_unknown_model_is_explained(tiny):
    with Line(tiny, "?model=another") as line:
        assert (line.first["error"]["code"], closing(line).code) == ("model_not_found", 1008)


def test_conversations_are_bounded_and_idle_ones_make_room(tight):
    wait_until(lambda: not tight.metrics()["antiphon:conversations"])
    with Line(tight) as first, Line(tight) as second, Line(tight) as third:
        assert (third.first["error"]["code"], closing(third).code) == ("too_many_conversations", 1013)
        for line in (first, second):
            close = closing(line)
            assert (close.code, close.reason) == (1000, "The conversation was idle for 3 seconds.")
        with Line(tight) as fourth:
            assert fourth.first["type"] == "session.created"


def test_the_greeting_gives_the_pages_address(tiny):
    assert f"{tiny.url}/ " in tiny.greeting
    service = Mock(names=["tiny"], conventions=OPENAI)
    assert "Open http://localhost:8000/ " in _greeting(service, ("0.0.0.0", 8000))


def test_a_stun_server_is_checked():
    assert read_stun_server("stun:a.example:3478") == read_stun_server("a.example:3478") == "a.example:3478"
    for text in ("turn:a.example:3478", "stun://a.example", "a.example:", "a.example:70000", "[::1]:3478"):
        with pytest.raises(LoadError, match="--stun-server"):
            read_stun_server(text)


@pytest.mark.slow
def test_hanging_up_200_times_after_the_first_audio(thinker):
    def hang_up(times):
        for _ in range(times):
            with Line(thinker) as line:
                line.add("What is two plus three?")
                line.send("response.create", response={"temperature": 0, "reasoning": {"effort": "none"}})
                line.until("output_audio.delta")
                line.socket.close_socket()  # With no goodbye
        thinker.wait_until_idle()
        wait_until(lambda: not thinker.metrics()["antiphon:conversations"])
        return resident_bytes(thinker.process)

    warm = hang_up(50)
    assert hang_up(150) - warm < 20e6
    assert thinker.new_output() == ""
