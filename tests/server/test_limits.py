"""Limits on input, and on where it may come from."""

import functools
import http.client
import struct
import threading
import zlib
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

from tests.media.inputs import picture_file, video_file, wav
from tests.server.served import HELLO, refusal, text_part, url_part

DOT = picture_file(Image.new("RGB", (8, 8), "red"))


def silence(seconds):
    return wav([np.zeros(seconds * 8000)], 8000)


@pytest.fixture(scope="module")
def web(media_folder):
    """Serves the media folder on loopback, and notes what was asked for."""

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            server.asked.append(self.path)

    (media_folder / "a dot.png").write_bytes(DOT)
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=media_folder)) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_40000_pixel_square(cascade):
    header = b"IHDR" + struct.pack(">II", 40_000, 40_000) + DOT[24:29]
    file = DOT[:12] + header + struct.pack(">I", zlib.crc32(header)) + DOT[33:]
    assert "limit of 120,000,000 pixels" in refusal(cascade.answer(url_part("image", file)))["message"]


@pytest.mark.parametrize("size", [600, 2_000_000])
def test_a_prompt_past_the_context(tiny, size):
    completion = tiny.http.post("/v1/completions", json={"prompt": "x" * size, "stream": True})
    for reply in (tiny.answer(text_part("x" * size)), completion):
        error = refusal(reply)
        assert error["code"] == "context_length_exceeded" and "limit of 512 tokens" in error["message"]


def test_the_answer_may_fill_the_context_and_no_more(tiny):
    assert tiny.chat(ignore_eos=True).json()["usage"]["total_tokens"] == 512
    assert refusal(tiny.chat(max_tokens=512 - 23))["code"] == "context_length_exceeded"


def test_a_declared_size_is_refused_before_the_body_is_sent(tiny):
    connection = http.client.HTTPConnection(tiny.url.removeprefix("http://"), timeout=60)
    connection.request("POST", "/v1/chat/completions", headers={"Content-Length": str(2**40)})
    reply = connection.getresponse()
    assert reply.status == 413 and b"--max-body-bytes" in reply.read()
    connection.close()


def test_a_large_body_whole_and_chunked(strict):
    chunked = strict.http.post("/v1/chat/completions", content=(b" " * 100_000 for _ in range(31)))
    for reply in (chunked, strict.upload(bytes(3_000_001))):
        assert "limit of 3,000,000 bytes" in refusal(reply, 413)["message"]


def test_too_many_values(tiny):
    assert "limit of 4096 messages" in refusal(tiny.chat(HELLO * 4097))["message"]
    crowded = [{"role": "user", "content": [text_part("")] * 4000}] * 5
    assert "limit of 16384 content parts" in refusal(tiny.chat(crowded))["message"]
    for path, field, kind in ("chat/completions", "messages", "text"), ("responses", "input", "input_text"):
        message = {"role": "user", "content": [{"type": kind, "text": ""}] * 4097}
        error = refusal(tiny.http.post(f"/v1/{path}", json={field: [message]}))
        assert error["param"] == f"{field}.0.content" and "4096 parts" in error["message"]
    assert "limit of 2,000,000" in refusal(tiny.chat(stop_token_ids=[0] * 2_000_001))["message"]


@pytest.mark.parametrize(
    ("kind", "files", "limit"),
    [
        ("image", [picture_file(Image.new("1", (101, 100)))], "10,000 pixels"),
        ("image", [DOT] * 4, "limit is 3"),
        ("audio", [silence(6)], "5 seconds"),
        ("audio", [silence(3)] * 2, "5 seconds in all"),
        ("video", [video_file(stamps=range(0, 40, 4))], "3 seconds"),
        ("video", [video_file(stamps=range(26))], "25 frames"),
    ],
    ids=["pixels", "parts", "recording", "recordings", "video", "frames"],
)
def test_media_past_a_limit(strict, kind, files, limit):
    assert limit in refusal(strict.answer(*(url_part(kind, file) for file in files)))["message"]


def test_limits_of_the_audio_routes(strict):
    assert strict.upload(silence(8)).json()["text"] == ""
    assert "limit of 8 seconds" in refusal(strict.upload(silence(9)))["message"]
    assert (
        "limit of 100 characters"
        in refusal(strict.http.post("/v1/audio/speech", json={"input": "a" * 101}))["message"]
    )


def test_local_sources_are_refused_by_default(cascade, web, media_folder):
    web.asked.clear()
    file = (media_folder / "a dot.png").as_uri()
    assert "--allowed-local-media-path" in refusal(cascade.answer(url_part("image", file)))["message"]
    for host in ("127.0.0.1", "localhost"):
        part = url_part("image", f"http://{host}:{web.server_port}/a%20dot.png")
        assert "--allowed-media-domains" in refusal(cascade.answer(part))["message"]
    assert web.asked == []


def test_flags_permit_what_they_name_and_no_more(strict, web, media_folder, tmp_path):
    def ask(source):
        return strict.answer(url_part("image", source), max_tokens=1, logprobs=True)

    for url in ((media_folder / "a dot.png").as_uri(), f"http://127.0.0.1:{web.server_port}/a%20dot.png"):
        assert ask(url).json()["choices"] == ask(DOT).json()["choices"]
    (tmp_path / "outside.png").write_bytes(DOT)
    (media_folder / "link.png").symlink_to(tmp_path / "outside.png")
    for path in (
        tmp_path / "outside.png",
        media_folder / "link.png",
        media_folder / ".." / tmp_path.name / "outside.png",
    ):
        assert "--allowed-local-media-path" in refusal(ask(path.as_uri()))["message"]
    assert "not listed" in refusal(ask(f"http://localhost:{web.server_port}/a%20dot.png"))["message"]
    assert "404" in refusal(ask(f"http://127.0.0.1:{web.server_port}/gone.png"))["message"]
