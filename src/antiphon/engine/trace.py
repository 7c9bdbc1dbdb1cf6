"""A timeline of steps and requests, in the JSON format that Perfetto and chrome://tracing open."""

import contextlib
import json
import logging
import os
import time
import zlib
from pathlib import Path
from typing import Any

import psutil

from antiphon.protocol.errors import LoadError

MAX_BYTES = 512 * 2**20  # About half a day of decoding
_END = b"\n]\n"


class Trace:
    """The file is open only during a write, and each write ends the list, so it is valid at any moment."""

    def __init__(self, path: str) -> None:
        server = psutil.Process(os.getppid())  # In a container, its id is the same at every start.
        title = f"antiphon {server.pid}, started at {server.create_time():.0f}"
        first = {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": title}}
        head = b"[\n" + json.dumps(first).encode()
        file, is_ours = Path(path).expanduser().absolute(), False
        with contextlib.suppress(OSError), file.open("rb") as old:
            is_ours = old.read(len(head)) == head  # A worker that was restarted carries on.
        try:
            with file.open("ab" if is_ours else "wb") as opened:
                opened.write(b"" if is_ours else head + _END)
                self._size = opened.tell()
        except OSError as error:
            raise LoadError(f"--trace {path} cannot be written ({error.strerror}).") from error
        self._path, self._has_ended = file, False
        self._epoch = time.time() - time.monotonic()
        self._tracks: dict[str, int] = {}

    def step(self, track: str, name: str, start: float, end: float, **facts: int) -> None:
        """Times are from `time.monotonic`."""
        if track not in self._tracks:
            self._tracks[track] = 2 + zlib.crc32(track.encode()) % 2**20  # The same after a restart
            self._write(
                {"ph": "M", "name": "thread_name", "tid": self._tracks[track], "args": {"name": track}}
            )
        when = {"ts": self._stamp(start), "dur": self._stamp(end) - self._stamp(start)}
        self._write({"ph": "X", "name": name, "tid": self._tracks[track], **when, "args": facts})

    def request(self, number: int, name: str, start: float) -> None:
        """One that ends now."""
        shared = {"name": name, "cat": "request", "id": number + 1, "tid": 1}
        self._write({"ph": "b", "ts": self._stamp(start), **shared})
        self._write({"ph": "e", "ts": self._stamp(time.monotonic()), **shared})

    def _stamp(self, moment: float) -> int:
        return int((self._epoch + moment) * 1e6)

    def _write(self, event: dict[str, Any]) -> None:
        if self._has_ended:
            return
        data, place = b",\n" + json.dumps(event | {"pid": 1}).encode() + _END, self._size - len(_END)
        with contextlib.suppress(OSError), self._path.open("r+b", buffering=0) as file:
            file.seek(place)
            if place + len(data) <= MAX_BYTES and file.write(data) == len(data):
                self._size = place + len(data)
                return
            file.seek(place)
            file.write(_END)
            file.truncate()
        self._has_ended = True
        logging.getLogger(__name__).warning("The trace ends here: %s is full or has gone", self._path)
