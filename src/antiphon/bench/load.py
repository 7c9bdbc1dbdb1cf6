"""Sends requests at a set concurrency, at a set rate of arrival, or at a rate within a concurrency."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

Result = TypeVar("Result")


@dataclass(frozen=True)
class Traffic:
    concurrency: int | None
    rate: float | None  # Requests a second

    def __str__(self) -> str:
        rate, most = self.rate and f"{self.rate:g}/s", self.concurrency and f"{self.concurrency} at once"
        return ", ".join(part for part in (rate, most) if part)


def arrivals(count: int, rate: float | None, seed: int) -> list[float]:
    """Seconds from the start: a Poisson process, scaled so that even a short run has the rate exactly."""
    if not rate or math.isinf(rate):
        return [0.0] * count
    gaps = np.random.default_rng(seed).exponential(size=count)
    return ((gaps.cumsum() - gaps) * count / rate / gaps.sum()).tolist()


async def apply(
    load: Traffic, count: int, seed: int, request: Callable[[], Awaitable[Result]]
) -> tuple[list[Result], float]:
    """Each request's result, and the seconds that they took in all."""
    slots, start, tasks = asyncio.Semaphore(load.concurrency or count), time.monotonic(), []

    async def in_slot() -> Result:
        try:
            return await request()
        finally:
            slots.release()

    async with asyncio.TaskGroup() as group:
        for arrival in arrivals(count, load.rate, seed):
            await asyncio.sleep(start + arrival - time.monotonic())
            await slots.acquire()
            tasks.append(group.create_task(in_slot()))
    return [task.result() for task in tasks], time.monotonic() - start
