"""A worker as a child process, reached through its standard streams."""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable

import psutil

from antiphon.runtime.protocol import read_messages, write_message
from antiphon.types.config import EngineConfig

# Not multiprocessing, which would import the user's script again. -P keeps their folder off the path.
COMMAND = [sys.executable, "-P", "-m", "antiphon.worker"]
_RUNNABLE = psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP


class WorkerProcess:
    """A `Link`. On Linux the worker dies with the thread that made this."""

    def __init__(self, config: EngineConfig, deliver: Callable[[list[object] | None], None]) -> None:
        # A group of its own, so that a signal to the server's group lets the server drain first.
        self._process = subprocess.Popen(
            COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0
        )
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        assert self._process.stdout
        try:
            read_messages(self._process.stdout, deliver)
            threading.Thread(target=self._write, name="pipe", daemon=True).start()
        except RuntimeError:
            self.stop()
            raise
        self.send(config)

    def send(self, message: object) -> None:
        self._outbox.put(message)

    def effort(self) -> tuple[float, bool]:
        seconds, is_runnable = 0.0, False
        with contextlib.suppress(psutil.Error):
            worker = psutil.Process(self._process.pid)
            for member in (worker, *worker.children(recursive=True)):  # It may be waiting for a compiler.
                seconds += sum(member.cpu_times()[:4])
            # On Linux each thread has a status, and the main one may be waiting for another.
            ids = [thread.id for thread in worker.threads()] if psutil.LINUX else [worker.pid]
            is_runnable = any(psutil.Process(each).status() in _RUNNABLE for each in ids)
        return seconds, is_runnable

    def stop(self) -> int:
        self._outbox.put(None)
        if self._process.returncode is None:  # A worker holds nothing that needs saving.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        return self._process.wait()

    def _write(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin as pipe:  # The reader reports a lost worker.
            while (message := self._outbox.get()) is not None:
                write_message(pipe, message)
                del message
