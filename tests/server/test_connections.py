"""Clients that stall lose their connections, and hold a bounded amount meanwhile."""

import asyncio
import contextlib
import http.client
import socket

import psutil
import pytest
from websockets.sync.client import connect

from antiphon.media.yielding import Yielding
from antiphon.protocol.errors import Overloaded
from antiphon.server.middleware.uploads import Uploads
from tests.server.served import wait_until
from tests.server.test_production import puppet, rest, send

IMPATIENT = "import antiphon.protocol.limits as limits; limits.MAX_SILENT_SECONDS = 1"
HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    with puppet(tmp_path_factory.mktemp("impatient"), prelude=IMPATIENT) as served:
        yield served


def dial(served):
    return socket.create_connection(("127.0.0.1", int(served.url.rpartition(":")[2])), timeout=60)


def until_closed(connection):
    with connection.makefile("rb") as file:
        return file.read()


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"", b""),
        (HEAD[:30], b""),
        (b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nGET /hea", b"200"),
        (HEAD % 1000 + b"{", b"408"),
        (HEAD % 2**30 + b"{", b"413"),
    ],
    ids=["nothing", "half a head", "half a second head", "half a body", "a refused body"],
)
def test_a_stalled_connection_is_closed(impatient, sent, status):
    with dial(impatient) as connection:
        connection.sendall(sent)
        assert until_closed(connection)[9:12] == status


def test_a_trickle_does_not_keep_an_upload_alive(impatient):
    with dial(impatient) as connection:
        connection.sendall(HEAD % 10_000)
        connection.settimeout(0.1)
        for _ in range(600):
            connection.sendall(b" ")
            with contextlib.suppress(TimeoutError):
                assert connection.recv(12) == b"HTTP/1.1 408"
                return
    pytest.fail("It was still open.")


def test_a_slow_answer_and_a_quiet_websocket_stay(impatient, tmp_path):
    with connect(impatient.url.replace("http", "ws") + "/v1/responses") as quiet:
        slow = send(impatient, f"await {tmp_path}/go", stream=True)
        with dial(impatient) as later:
            until_closed(later)
        (tmp_path / "go").touch()
        assert rest(slow)[-1] == "[DONE]"
        quiet.send('{"type": "response.create", "input": "hello"}')
        assert "response.created" in quiet.recv(60)


def test_uploads_share_their_room_and_all_finish():
    uploads, held, peak = Uploads(max_body_bytes=100, room=200), 0, 0

    async def request():
        nonlocal held
        left = 10

        async def receive():
            nonlocal left, held, peak
            await asyncio.sleep(0)
            left, held = left - 1, held + 10
            peak = max(peak, held)
            return {"type": "http.request", "body": bytes(10), "more_body": left > 0}

        with uploads.holding(100) as upload:
            pieces = [piece async for piece in uploads.read(upload, receive, Yielding(lambda: False))]
            await asyncio.sleep(0.01)
            held -= 100
        return len(pieces), upload.is_whole

    async def crowd():
        return await asyncio.gather(*(request() for _ in range(12)))

    assert asyncio.run(crowd()) == [(10, True)] * 12
    assert peak <= 200 + 200 / 4 + 100 + 12 * 10  # Of 1,200


def test_one_slow_upload_does_not_hold_up_all_the_others(monkeypatch):
    monkeypatch.setattr("antiphon.server.middleware.uploads._PATIENCE_SECONDS", 0)
    uploads = Uploads(max_body_bytes=100, room=200)

    async def request(*sizes, slow_until=None):
        left = list(sizes)

        async def receive():
            await (slow_until.wait() if slow_until else asyncio.sleep(0))
            return {"type": "http.request", "body": bytes(left.pop(0)), "more_body": bool(left)}

        with uploads.holding(sum(sizes)) as upload, contextlib.suppress(Overloaded):
            async for _ in uploads.read(upload, receive, Yielding(lambda: False)):
                pass
        return upload.is_whole

    async def crowd():
        slow = asyncio.create_task(request(100, slow_until=(others_ended := asyncio.Event())))
        *large, small = await asyncio.gather(*(request(70, 10, 10) for _ in range(3)), request(1, 1))
        others_ended.set()
        return await slow, small, any(large), all(large)

    assert asyncio.run(crowd()) == (True, True, True, False)


def test_long_work_on_large_bodies_does_not_hold_up_an_upload(tmp_path):
    with puppet(tmp_path, "--max-body-bytes", 3_000_000) as served:
        padding = "a" * 2_900_000
        working = [send(served, f"await {tmp_path}/go", stream=True, unknown=padding) for _ in range(6)]
        (tmp_path / "go").touch()
        assert [rest(reply)[-1] for reply in working] == ["[DONE]"] * 6


def test_the_descriptor_limit_is_raised_and_its_end_logged_once(tmp_path):
    prelude = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 128))"
    with puppet(tmp_path, prelude=prelude) as served:
        assert psutil.Process(served.process.pid).rlimit(psutil.RLIMIT_NOFILE) == (128, 128)
        before = served.log.read_text()
        with contextlib.ExitStack() as crowd:
            for _ in range(200):
                crowd.enter_context(dial(served))
            wait_until(lambda: "out of file descriptors" in served.log.read_text())
        with contextlib.closing(http.client.HTTPConnection(served.url.removeprefix("http://"))) as client:
            client.request("GET", "/health")
            assert client.getresponse().status == 200
        assert len(served.log.read_text().removeprefix(before).splitlines()) == 1
