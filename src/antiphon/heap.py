"""Gives freed memory back once a process is idle. glibc would keep as much as its busiest moment took."""

import asyncio
import ctypes
import platform

IDLE_SECONDS = 2.0


class Heap:
    def __init__(self) -> None:
        self._trimming: asyncio.TimerHandle | None = None

    def note(self, is_busy: bool) -> None:
        if self._trimming:
            self._trimming.cancel()
        if not is_busy:
            self._trimming = asyncio.get_running_loop().call_later(IDLE_SECONDS, trim)


def trim() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
