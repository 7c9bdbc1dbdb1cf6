"""A worker as a child process, reached through its standard streams."""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import IO, Any

import psutil

from antiphon.executor.messages import read_messages
from antiphon.protocol.config import EngineConfig

# Not multiprocessing, which would import the user's script again. -P keeps their folder off the path.
COMMAND = [sys.executable, "-P", "-m", "antiphon.worker"]
_RUNNABLE = psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP


class Child:
    """On Linux the worker dies with the thread that made this."""

    def __init__(self, command: list[str], **options: Any) -> None:
        # A group of its own, so that a signal to the server's group lets the server drain first.
        self.process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0, **options
        )

    def effort(self) -> tuple[float, bool]:
        seconds, is_runnable = 0.0, False
        with contextlib.suppress(psutil.Error):
            worker = psutil.Process(self.process.pid)
            members = worker, *worker.children(recursive=True)  # It may wait for a compiler, or another rank.
            for member in members:
                seconds += sum(member.cpu_times()[:4])
            # On Linux each thread has a status, and the main one may be waiting for another.
            ids = (thread.id for one in members for thread in one.threads()) if psutil.LINUX else [worker.pid]
            is_runnable = any(psutil.Process(each).status() in _RUNNABLE for each in ids)
        return seconds, is_runnable

    def stop(self) -> int:
        if self.process.returncode is None:  # A worker holds nothing that needs saving.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        return self.process.wait()


def write_messages(pipe: IO[bytes], outbox: queue.SimpleQueue[object]) -> None:
    """Until None comes. Messages that wait together leave together."""
    with contextlib.suppress(OSError), pipe:  # The reader reports a lost worker.
        while (message := outbox.get()) is not None:
            pickle.dump(message, pipe, protocol=5)
            del message
            if outbox.empty():
                pipe.flush()


class WorkerProcess(Child):
    """A `Link`."""

    def __init__(self, config: EngineConfig, deliver: Callable[[list[object] | None], None]) -> None:
        super().__init__(COMMAND)
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        try:
            read_messages(self.process.stdout, deliver)
            writing = self.process.stdin, self._outbox
            threading.Thread(target=write_messages, args=writing, name="pipe", daemon=True).start()
        except RuntimeError:
            self.stop()
            raise
        self.send(config)

    def send(self, message: object) -> None:
        self._outbox.put(message)

    def stop(self) -> int:
        self._outbox.put(None)
        return super().stop()
