import asyncio
import base64
import gzip
import random
import threading
import tracemalloc
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest

from antiphon.media import download
from antiphon.media.fetch import decode_base64, fetch
from antiphon.protocol.errors import InvalidRequest, LimitExceeded
from antiphon.protocol.limits import MediaAccess

DEFAULT = MediaAccess()
LOOPBACK = MediaAccess(allowed_media_domains=("127.0.0.1",))


def get(url, access=DEFAULT, max_bytes=10_000):
    return asyncio.run(fetch(url, access, max_bytes))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.headers)
        route, _, argument = self.path.partition("?")
        if route == "/stall":
            self.rfile.read()
            return
        self.send_response({"/redirect": 302, "/missing": 404}.get(route, 200))
        body = b"media"
        if route == "/redirect":
            self.send_header("Location", unquote(argument) or "/redirect")
        if route == "/gzip":
            self.send_header("Content-Encoding", "gzip")
            body = gzip.compress(bytes(int(argument)))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body)
            while route == "/endless":
                self.wfile.write(bytes(4096))

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "url",
    [
        "data:image/png;base64,+/8=",
        "DATA:;BASE64,-_8",
        " data:audio/wav;base64,+/\r\n 8=\n",
        "data:;base64,%2B%2F8%3D",
        "data:video/webm;codecs=vp8,opus;base64,+/8=",
        "data:,%FB%FF",
    ],
)
def test_data_urls(url):
    assert get(url) == b"\xfb\xff"


@pytest.mark.parametrize("text", ["a", "ab!d", "é", "ab=cd"])
def test_bad_base64_is_refused(text):
    with pytest.raises(InvalidRequest, match="base64"):
        decode_base64(text)


@pytest.mark.parametrize(
    "url", ["", "cat.png", "data:image/png", "gopher:x", "http://", "http://localhost:port"]
)
def test_bad_urls_are_refused(url):
    with pytest.raises(InvalidRequest, match="URL"):
        get(url)


def test_files_are_read_only_under_the_allowed_folder(tmp_path):
    folder, outside = tmp_path / "media", tmp_path / "media-private"
    folder.mkdir()
    outside.write_bytes(b"private")
    (folder / "a b").write_bytes(b"media")
    (folder / "link").symlink_to(outside)
    access, url = MediaAccess(str(folder)), (folder / "a b").as_uri()
    assert get(url, access) == b"media"
    with pytest.raises(LimitExceeded, match="4 bytes"):
        get(url, access, max_bytes=4)
    with pytest.raises(InvalidRequest, match="--allowed-local-media-path"):
        get(url)
    messages = set()
    for name in ["link", "../media-private", "%2e%2e/media-private", "../absent", "absent", ".", "%00"]:
        with pytest.raises(InvalidRequest, match="--allowed-local-media-path") as refusal:
            get(f"{folder.as_uri()}/{name}", access)
        messages.add(refusal.value.message)
    assert len(messages) == 1


def test_which_addresses_are_public():
    public = "8.8.8.8 2606:4700::1 ::ffff:8.8.8.8 64:ff9b::8.8.8.8"
    others = (
        "127.0.0.1 0.0.0.0 10.0.0.1 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 192.0.0.100 224.0.0.1 "
        ":: ::1 fe80::1 fc00::1 fec0::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1::"
    )
    assert [ip for ip in f"{public} {others}".split() if download.is_public(ip)] == public.split()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"])
def test_loopback_is_refused_by_default(server, host):
    with pytest.raises(InvalidRequest, match="--allowed-media-domains"):
        get(f"http://{host}:{server.server_port}/")
    assert not server.requests


def test_an_allowed_host_is_fetched_without_a_proxy(server, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", server.url + "/missing")
    assert get(server.url + "/redirect?/gzip%3F10000", LOOPBACK) == bytes(10_000)
    assert server.requests[0]["User-Agent"].startswith("antiphon")


def test_a_redirect_must_stay_on_the_list(server):
    with pytest.raises(InvalidRequest, match="localhost is not listed in --allowed-media-domains"):
        get(f"{server.url}/redirect?http://localhost:{server.server_port}/", LOOPBACK)
    assert len(server.requests) == 1


def test_a_public_host_is_reached_at_the_address_that_was_checked(server, monkeypatch):
    async def resolve(host):
        return {"public.test": ["127.0.0.1"], "mixed.test": ["127.0.0.1", "not public"]}[host]

    monkeypatch.setattr(download, "_resolve", resolve)
    monkeypatch.setattr(download, "is_public", "127.0.0.1".__eq__)
    host = f"public.test:{server.server_port}"
    assert get(f"http://{host}/") == b"media"
    assert server.requests[0]["Host"] == host
    with pytest.raises(InvalidRequest, match=r"mixed\.test is not public"):
        get(f"http://{host}/redirect?http://mixed.test:{server.server_port}/")


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/endless", "limit of 10,000 bytes"),
        ("/gzip?1000000", "limit of 10,000 bytes"),
        ("/missing", "404"),
        ("/redirect", "5 times"),
        ("/redirect?file:///absent", "http: or https:"),
    ],
)
def test_failed_downloads_name_their_cause(server, path, cause):
    with pytest.raises(InvalidRequest, match=cause):
        get(server.url + path, LOOPBACK)


def test_a_stalled_download_times_out(server, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.05)
    with pytest.raises(LimitExceeded, match="seconds"):
        get(server.url + "/stall", LOOPBACK)


def test_a_large_data_url_is_decoded_in_pieces_with_no_copies(monkeypatch):
    data = random.Random(0).randbytes(3_000_001)
    text = base64.encodebytes(data).decode()
    url, escaped = f"data:;base64,{text}", f"data:;base64,{quote(text, safe='')}"

    async def decodes(url):
        return await fetch(url, MediaAccess(), len(data)) == data

    assert asyncio.run(decodes(escaped))
    tracemalloc.start()
    is_right = asyncio.run(decodes(url))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert is_right and peak < 2 * len(data)
    for size in range(3, 9):
        monkeypatch.setattr("antiphon.media.fetch._PIECE_CHARS", size)
        assert decode_base64("QUJD RA==\n") == b"ABCD"
        with pytest.raises(InvalidRequest):
            decode_base64("QQ==QQ==")
