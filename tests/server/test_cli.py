import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import httpx
import psutil
import pytest
from PIL import Image

from antiphon.cli.ask import _converse
from antiphon.cli.flags import build_parser
from tests.server.served import HELLO, refusal, start, wait_until, words
from tests.server.test_server import FLOOD, send

ANTIPHON = [sys.executable, "-m", "antiphon"]


def run(*args):
    return subprocess.run([*ANTIPHON, *map(str, args)], capture_output=True, text=True, timeout=300)


def complaint(*args):
    result = run(*args)
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("antiphon: ") and line.endswith(".")
    return line


def worker_of(process):
    (worker,) = wait_until(psutil.Process(process.pid).children)
    return worker


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_taken_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert complaint("serve", "--port", port).endswith(f"port {port}: Address already in use.")


@pytest.mark.slow
def test_a_model_that_cannot_be_served(tmp_path):
    assert "neither a folder nor a model" in complaint("serve", tmp_path / "gone", "--port", 0)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    assert "bert model, which is not supported" in complaint("serve", tmp_path, "--port", 0)


def test_ask_refuses_before_loading(tmp_path):
    assert "Give a question" in complaint("ask")
    assert "no file" in complaint("ask", "Hi", "--image", tmp_path / "gone.png")
    assert ".wav" in complaint("ask", "Hi", "--speak", tmp_path / "answer.txt")


@pytest.mark.slow
def test_ask_hears_sees_and_speaks(cascade, tmp_path):
    question, picture, answer = (tmp_path / name for name in ("question.mp3", "blue.png", "answer.FLAC"))
    question.write_bytes(cascade.say("What color is this picture?", "mp3"))
    Image.new("RGB", (64, 64), "blue").save(picture)
    result = run(
        "ask",
        "--audio",
        question,
        "--image",
        picture,
        "--speak",
        answer,
        "--temperature",
        0,
        "--max-tokens",
        12,
    )
    assert result.returncode == 0, result.stderr
    assert "blue" in words(result.stdout)
    assert answer.read_bytes() == cascade.say(result.stdout.removesuffix("\n"), "flac")


@pytest.mark.parametrize("reason", ["stop", "length"])
def test_ask_tells_of_an_answer_that_was_cut(reason, capsys):
    async def generate(prompt, sampling):
        answer = SimpleNamespace(text="Once upon", reasoning=None, finish_reason=reason)
        yield SimpleNamespace(outputs=[answer], final_output_type="text")

    flags = build_parser().parse_args(["ask", "Tell a story."])
    asyncio.run(_converse(SimpleNamespace(generate=generate), flags, None))
    printed = capsys.readouterr()
    assert (printed.out, "cut short" in printed.err) == ("Once upon\n", reason == "length")


def test_the_greetings_examples_run(cascade, tmp_path):
    chat, speak, hear = (line for line in cascade.greeting.splitlines() if line.startswith("  curl"))
    if subprocess.run("command -v curl", shell=True, capture_output=True).returncode:
        pytest.skip("needs curl")
    environment = os.environ | {"no_proxy": "*"}
    replies = [
        subprocess.run(
            line, shell=True, cwd=tmp_path, env=environment, capture_output=True, check=True
        ).stdout
        for line in (chat.replace('{"messages"', '{"max_tokens": 2, "messages"'), speak, hear)
    ]
    assert json.loads(replies[0])["object"] == "chat.completion"
    assert json.loads(replies[2])["usage"]["type"] == "duration"


def test_503_while_loading_and_then_ctrl_c(tiny_llama):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*ANTIPHON, "serve", tiny_llama, "--port", str(port), "--disable-uvicorn-access-log"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, process_group=0
    ) as process:
        try:
            worker = worker_of(process)
            wait_until(lambda: "antiphon.worker" in worker.cmdline())
            worker.suspend()  # So that it is still loading, however slow this machine is
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http:
                for reply in (
                    http.get("/health"),
                    http.post("/v1/chat/completions", json={"messages": HELLO}),
                ):
                    assert refusal(reply, 503)["message"] == "The model is still loading."
            os.killpg(process.pid, signal.SIGINT)  # A terminal signals the whole group.
            assert (process.communicate(timeout=60)[0], process.returncode) == (b"", 130)
            assert is_gone(worker)
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)],
)
@pytest.mark.slow
def test_stopping_with_a_stalled_client_leaves_nothing(tiny_llama, tmp_path, number, status):
    with start(tmp_path, tiny_llama, "--shutdown-timeout", 1) as served:
        worker = worker_of(served.process)
        with send(served, "/v1/chat/completions", FLOOD | {"messages": HELLO, "stream": True}) as connection:
            connection.recv(1)
            served.process.send_signal(number)
            assert served.process.wait(60) == status
        assert is_gone(worker) and served.new_output() == ""
