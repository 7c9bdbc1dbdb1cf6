"""Tries each grammar in another process first.

llguidance's own limits miss some grammars: a long chain of references overflows its stack, and others
keep it busy for minutes. Neither can be stopped within a process.
"""

import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer

MAX_SECONDS = 2  # Of processor time
_STACK_BYTES = 2**21  # Less than any thread of the worker has


class Trials(threading.local):
    """Each thread keeps one process, which ends when its input does."""

    _process: subprocess.Popen[bytes] | None = None

    def survives(self, description: str) -> bool:
        if not self._process or self._process.poll() is not None:
            command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        process = self._process
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(description.encode() + b"\n")
            process.stdin.flush()
            if process.stdout.readline():
                return True
        process.communicate()
        return False


def _serve() -> None:
    tokenizer = LLTokenizer("byte")
    for description in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)  # Its signal ends the process.
        LLMatcher(tokenizer, description, log_level=0).compute_bitmask()
        print(flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    ThreadPoolExecutor(1).submit(_serve).result()
