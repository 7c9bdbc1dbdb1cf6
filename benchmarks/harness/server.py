"""Run `antiphon serve` for the length of a benchmark."""

import contextlib
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import httpx
import psutil

START_SECONDS = 1800  # A first start downloads and compiles.


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen[bytes]


@contextlib.contextmanager
def serve(*args: str) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "antiphon", "serve", *args, "--port", str(port)]
    # Standard output is kept for the tables.
    server = Server(f"http://127.0.0.1:{port}", subprocess.Popen(command, stdout=sys.stderr))
    try:
        _wait_until_healthy(server)
        yield server
    finally:
        _stop(server.process)


def connect(url: str) -> httpx.Client:
    """A client that raises on any error status, with the server's own message."""

    def check(response: httpx.Response) -> None:
        if response.is_error:
            raise RuntimeError(f"{response.url.path}: {response.status_code} {response.read().decode()}")

    # A proxy from the environment would add its own time.
    return httpx.Client(base_url=url, timeout=600, trust_env=False, event_hooks={"response": [check]})


def served_model(client: httpx.Client) -> str:
    return client.get("/v1/models").json()["data"][0]["id"]


def resident_bytes(process: subprocess.Popen[bytes]) -> int:
    """Summed over the process and its descendants. Pages that they share count once for each."""
    total = 0
    for member in _tree(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += member.memory_info().rss
    return total


class PeakMemory:
    """Samples `resident_bytes` while its `with` block runs."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.bytes = resident_bytes(process)
        self._process = process
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> "PeakMemory":
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._done.wait(0.05):
            self.bytes = max(self.bytes, resident_bytes(self._process))


def _tree(process: subprocess.Popen[bytes]) -> list[psutil.Process]:
    if process.poll() is None:  # Once it has ended, its id may be someone else's.
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(process.pid)
            return [root, *root.children(recursive=True)]
    return []


def _wait_until_healthy(server: Server) -> None:
    deadline = time.monotonic() + START_SECONDS
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        while time.monotonic() < deadline:
            if server.process.poll() is not None:
                raise RuntimeError(f"The server exited with status {server.process.returncode}.")
            with contextlib.suppress(httpx.TransportError):
                if client.get("/health").status_code == 200:
                    return
            time.sleep(0.1)
    raise TimeoutError(f"The server was not healthy after {START_SECONDS} s.")


def _stop(process: subprocess.Popen[bytes]) -> None:
    workers = _tree(process)[1:]
    process.terminate()
    try:
        process.wait(20)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    # A worker left behind would slow the next measurement.
    for worker in workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()
