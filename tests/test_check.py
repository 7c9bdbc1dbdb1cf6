import asyncio
import base64
import contextlib
import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np
import pytest

from antiphon.check.cases import Case
from antiphon.check.listener import Listener
from antiphon.check.replies import Reply, ask, connect
from antiphon.check.sound import end_of_sound, longest_silence, starvation
from antiphon.check.verdict import judge
from antiphon.check.words import compare, spoken_words
from antiphon.cli.main import main
from antiphon.media.encode import encode_audio
from antiphon.protocol.errors import InvalidRequest
from benchmarks.inputs.audio import RATE, synthesise, to_pcm16, to_wav

SENTENCE = "The weather is lovely in the garden today."
LONG = (
    "We walked along the river in the morning, and then we sat down under a tree to eat our bread and cheese."
)
BABBLE = "Purple monkeys borrow seven umbrellas."
ONCE = Case("once", ["Hello"])


def speech(*texts):
    return np.concatenate(
        [np.pad(synthesise(text, "en_US-ljspeech-medium"), (0, RATE // 5)) for text in texts]
    )


def chunk(delta, modality=None, **choice):
    return {"choices": [{"delta": delta, **choice}]} | ({"modality": modality} if modality else {})


def encoded(data):
    return base64.b64encode(data).decode()


def spoken(text, samples):
    """The sound comes in one piece, so that a busy machine cannot make a gap."""
    sound = chunk({"content": encoded(to_wav(samples))}, "audio", finish_reason="length")
    return [chunk({"content": text}, "text"), sound]


@contextlib.contextmanager
def mock_server(chunks, picture_status=200):
    """Gives every question the same answer. Yields its address, and the requests that it gets."""
    requests = []
    stream = (
        "".join(f"data: {json.dumps(each, ensure_ascii=False)}\n\n" for each in chunks) + "data: [DONE]\n\n"
    )

    class Handler(BaseHTTPRequestHandler):
        def reply(self, status, text):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            listing = json.dumps({"data": [{"id": "mock\x1b[2J"}, {"id": "other"}]})
            self.reply(*((200, listing) if self.path == "/v1/models" else (404, "Lost\x1b[2J")))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(body | {"key": self.headers["Authorization"]})
            status = 200 if isinstance(body["messages"][0]["content"], str) else picture_status
            self.reply(status, stream if status == 200 else "No pictures\x1b[2J")

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()


def read(chunks, case=ONCE):
    async def run(url):
        async with httpx.AsyncClient(base_url=url, trust_env=False) as client:
            return await ask(client, "mock", None, case)

    with mock_server(chunks) as (url, _):
        return asyncio.run(run(url))


@pytest.fixture(scope="module")
def whisper(published):
    return published("openai/whisper-base")


@pytest.fixture(scope="module")
def listener(whisper):
    with contextlib.closing(Listener(whisper)) as listener:
        asyncio.run(listener.wait_until_ready())
        yield listener


@pytest.fixture
def command(monkeypatch, capsys, tmp_path, listener):
    """Runs `antiphon check`, and returns what it exits with and prints."""
    # A worker takes seconds to start, so all runs share one.
    monkeypatch.setattr("antiphon.cli.check.Listener", lambda folder: listener)
    monkeypatch.setattr(listener, "close", lambda: None)

    def run(url, *flags):
        monkeypatch.setattr(sys, "argv", ["antiphon", "check", "--base-url", url, *map(str, flags)])
        monkeypatch.chdir(tmp_path)
        try:
            main()
        except SystemExit as stop:
            return stop.code, capsys.readouterr().out
        return 0, capsys.readouterr().out

    return run


def results(output):
    rows = [line.split() for line in output.splitlines()[3:] if not line.startswith((" ", "All "))]
    return {row[0]: " ".join(row[1:3]) for row in rows}


def test_a_sound_server_passes_and_may_refuse_pictures(command, whisper, tmp_path):
    with mock_server(spoken(SENTENCE, speech(SENTENCE)), picture_status=400) as (url, requests):
        code, output = command(url, "--asr-model", whisper, "--api-key", "k", "--voice", "Ethan")
    assert code == 0
    assert results(output) == {
        "one-word": "pass 30/30",
        "caption": "skip the",
        "long": "pass 1/1",
        "cut": "pass 1/1",
        "five-at-once": "pass 5/5",
    }
    assert r"refuses pictures (HTTP 400: No pictures\x1b[2J)" in output and "\x1b" not in output
    assert output.count("note: an answer of 8 words") == 2
    assert len(requests) == 38
    sent = {(each["model"], each["key"], each["voice"], each["audio"]["voice"]) for each in requests}
    assert sent == {("mock\x1b[2J", "Bearer k", "Ethan", "Ethan")}
    assert not list(tmp_path.iterdir())


def test_babble_fails_and_is_saved(command, whisper, tmp_path):
    text, samples = SENTENCE + "\x07", speech(SENTENCE, BABBLE)
    with mock_server(spoken(text, samples), picture_status=500) as (url, _):
        code, output = command(url, "--asr-model", whisper)
    (folder,) = (tmp_path / "antiphon-check").iterdir()
    assert code == f"antiphon: 38 of 38 replies failed: see antiphon-check/{folder.name}."
    assert 'one-word-01 and 29 more: similarity 0.762 is under 0.9; extra speech: "purple monkeys' in output
    assert "caption-01: HTTP 500" in output and "\x07" not in output
    assert len(list(folder.iterdir())) == 2 * 38
    assert (folder / "long-01.wav").read_bytes() == to_wav(samples)
    assert json.loads((folder / "long-01.json").read_text())["text"] == text


def test_a_dropped_last_word_fails_though_the_rest_is_similar(command, whisper):
    with mock_server(spoken(LONG, speech(LONG.replace(" cheese", "")))) as (url, _):
        code, output = command(url, "--asr-model", whisper)
    assert code.startswith("antiphon: 38 of 38 replies failed")
    assert '  long-01: missing end: "cheese"\n' in output


@pytest.mark.parametrize(
    ("flags", "alone", "together"),
    [
        ((), "FAIL 0/1", "FAIL 0/5"),
        (("--allow-starvation", "at-once"), "FAIL 0/1", "pass 5/5"),
        (("--allow-starvation", "all"), "pass 1/1", "pass 5/5"),
    ],
)
def test_starvation_fails_unless_allowed(command, whisper, monkeypatch, flags, alone, together):
    monkeypatch.setattr("antiphon.check.verdict.starvation", lambda pieces: 0.5)
    with mock_server(spoken(SENTENCE, speech(SENTENCE))) as (url, _):
        code, output = command(url, "--asr-model", whisper, *flags)
    assert (results(output)["long"], results(output)["five-at-once"]) == (alone, together)
    assert (code == 0) == ("all" in flags)
    assert ("note: 5 starved, and passed only because of --allow-starvation" in output) == bool(flags)


def test_bad_flags_and_servers_are_explained(command, tmp_path):
    with mock_server([]) as (url, _):
        assert command(url + "/x")[0] == rf"antiphon: {url}/x/models answered 404: Lost\x1b[2J"
        assert command(url.removeprefix("http://"))[0].startswith("antiphon: --base-url must start with")
        assert command(url, "--api-key", "é")[0].startswith("antiphon: --api-key must be")
        (tmp_path / "file").touch()
        assert command(url, "--output", "file")[0] == "antiphon: file is not a folder."
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "gave no model (ConnectError" in command(f"http://127.0.0.1:{deaf.getsockname()[1]}/v1")[0]


def faults(listener, text, samples, case=ONCE, pieces=()):
    reply = Reply(text, bytearray(to_pcm16(samples)), RATE, list(pieces), "stop")
    return asyncio.run(judge(listener, case, reply)).faults


@pytest.mark.parametrize("text", ["Paris.", SENTENCE])
def test_noise_after_the_last_word_fails(listener, text):
    noise = np.random.default_rng(0).normal(0, 0.05, 3 * RATE // 2)
    assert faults(listener, text, speech(text)) == []
    assert faults(listener, text, np.concatenate([speech(text), noise])) == [
        "extra sound: it goes on 1 s or more after the last word"
    ]


def test_gaps_and_empty_replies_fail(listener):
    samples = speech(SENTENCE)
    assert faults(listener, SENTENCE, samples, pieces=[(0, 1), (1.09, 1)]) == []
    assert faults(listener, SENTENCE, samples, pieces=[(0, 1), (1.11, 1)]) == [
        "gap: playback starved for 0.11 s"
    ]
    paused = np.concatenate([samples, np.zeros(2 * RATE), speech("Paris is a city.")])
    (fault,) = faults(listener, SENTENCE + " Paris is a city.", paused)
    assert fault.startswith("gap: 2.") and fault.endswith("s of silence")
    assert faults(listener, "", samples[:0])[:2] == ["the reply has no words", "the reply has no audio"]
    assert faults(listener, SENTENCE, samples, Case("cut", [], is_cut=True)) == [
        "max_tokens did not end the answer"
    ]


def test_gaps_are_measured():
    assert starvation([(5, 1), (5.5, 1), (7.25, 1), (8.5, 1)]) == 0.5
    tone, second = np.sin(np.arange(RATE, dtype=np.float32)), np.zeros(RATE, np.float32)
    assert longest_silence(np.concatenate([tone, second, second, tone, second])) == 2
    assert longest_silence(np.concatenate([tone, second])) == longest_silence(second) == 1
    assert end_of_sound(np.concatenate([second, tone, tone / 100])) == 2 * RATE


@pytest.mark.parametrize(
    ("text", "heard", "similarity", "fault"),
    [
        ("# Hi\n- **Bold** [link](http://a.example/b) 🙂", "Hi, bold link.", 1, ""),
        ("It’s 21 colours & 5%.", "It is twenty-one colors and five percent", 1, ""),
        ("Warm sunlight, ice cream", "warm sun light icecream", 1, ""),
        ("We went to the sea", "We went to the see", 0.8, ""),
        ("We went to the sea", "We went to the moon", 0.8, 'missing end: "sea" was heard as "moon"'),
        ("Paris (in France)", "Paris", 0.5, 'missing end: "in france"'),
        ("It was 1921", "It was nineteen twenty", 2 / 3, 'missing end: "1921" was heard as "1920"'),
        ("Paris", "Paris, Paris", 2 / 3, 'extra speech: "paris"'),
        ("go on " * 50, "go on " * 49 + "go", 198 / 199, 'missing end: "on"'),
        ("go on " * 50, "go on " * 20 + "so on " + "go on " * 29, 0.99, ""),
        ("", "", 0, ""),
    ],
)
def test_words_are_compared_as_spoken(text, heard, similarity, fault):
    match = compare(*(spoken_words(each, {"colours": "colors"}) for each in (text, heard)))
    assert (match.similarity, match.ending_fault) == (pytest.approx(similarity), fault)


@pytest.mark.parametrize("shape", ["openai", "omni-wav", "omni-pcm"])
def test_both_shapes_are_read(shape):
    samples, text = np.linspace(-0.5, 0.5, 12_000, dtype=np.float32), "Hi\u2028there"
    pcm, halves, rate = to_pcm16(samples), np.split(samples, 2), 24_000 if shape == "openai" else 16_000
    chunks = {
        "openai": [chunk({"audio": {"transcript": text}})]
        + [chunk({"audio": {"data": encoded(piece)}}) for piece in (pcm[:1001], pcm[1001:])],
        "omni-wav": [chunk({"content": text}, "text")]
        + [chunk({"content": encoded(encode_audio(half, "wav", rate))}, "audio") for half in halves],
        "omni-pcm": [chunk({"content": text}, "text")]
        + [
            chunk({"content": encoded(to_pcm16(half))}, "audio", audio_metadata={"sample_rate_hz": rate})
            for half in halves
        ],
    }[shape]
    (reply,) = read([*chunks, chunk({}, finish_reason="stop"), {"choices": []}])
    assert (reply.error, reply.text, reply.pcm, reply.rate) == ("", text, pcm, rate)
    assert sum(seconds for _, seconds in reply.pieces) == pytest.approx(12_000 / rate)


@pytest.mark.parametrize(
    ("chunks", "error"),
    [
        ([chunk({"content": "Hi"})], "the stream ended with no finish_reason"),
        ([{"error": "Out of memory"}], "the server reported Out of memory"),
        ([[1]], "the reply could not be read (AttributeError"),
        ([chunk({"content": encoded(b"RIFF")}, "audio")], "the reply could not be read (EOFError"),
    ],
)
def test_a_broken_stream_ends_its_check(chunks, error):
    (reply,) = read(chunks, Case("twice", ["Hello", "Hello"]))
    assert reply.error.startswith(error)


def test_a_stale_ssl_cert_file_is_named_and_leaves_plain_http_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "gone.pem"))
    assert connect("http://127.0.0.1:8000/v1", "").base_url.port == 8000
    with pytest.raises(InvalidRequest, match="SSL_CERT_FILE"):
        connect("https://127.0.0.1:8000/v1", "")
