"""The soak of one server: solo runs, a warm-up, a steady load, and the same load with its worker harmed."""

import asyncio
import contextlib
import itertools
import random
import subprocess
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from antiphon.heap import IDLE_SECONDS
from benchmarks.harness.report import progress
from benchmarks.harness.server import resident_bytes
from benchmarks.load.soak.asking import Answer, Refused, ask
from benchmarks.load.soak.babble import babble
from benchmarks.load.soak.cases import Case, cases_for, spoiled

_CONDUCT = {"plain": 62, "hang-up": 12, "slow reader": 8, "bad input": 14, "random events": 4}
_HELD = (
    "vllm:num_requests_running",
    "vllm:kv_cache_usage_perc",
    "antiphon:open_streams",
    "antiphon:conversations",
)
MAX_GROWTH = 0.05


@dataclass(frozen=True)
class Plan:
    requests: int
    kills: int
    clients: int = 8
    variants: int = 4
    floods: bool = True  # Answers of thousands of tokens
    seed: int = 0
    patience: float = 600  # Seconds after which a request is taken never to end


@dataclass
class Outcome:
    counts: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    warm_bytes: int = 0
    growth: float = 0.0  # Of both processes over the steady load, plus the server's own over the kills
    slowest_notice: float = 0.0  # Seconds from harming the worker until /health said so


class Soak:
    def __init__(self, url: str, server: subprocess.Popen[bytes], media: Path, plan: Plan) -> None:
        self._http = httpx.AsyncClient(base_url=url, timeout=None, trust_env=False)
        self._server, self._media, self._plan = server, media, plan
        self._outcome, self._numbers = Outcome(), itertools.count()
        self._solo: list[tuple[Case, Answer]] = []
        self._is_well, self._recoveries = asyncio.Event(), 0

    async def run(self) -> Outcome:
        plan, outcome, front = self._plan, self._outcome, psutil.Process(self._server.pid)
        self._is_well.set()
        async with self._http:
            model = (await self._http.get("/page/model")).json()
            for case in cases_for(model, self._media, plan.variants, plan.floods):
                self._solo.append((case, await asyncio.wait_for(ask(self._http, case), plan.patience)))
            # Threads, grammar helpers and heaps grow on demand, up to a bound. Chance alone reaches it late.
            for case, _ in self._solo:
                await asyncio.wait_for(
                    asyncio.gather(*(ask(self._http, case) for _ in range(3))), plan.patience
                )
            warming, harmed = plan.requests // 4, plan.requests // 5
            await self._load(warming)
            outcome.warm_bytes = resident_bytes(self._server)
            await self._load(plan.requests - warming - harmed)
            grown, front_bytes = resident_bytes(self._server) - outcome.warm_bytes, front.memory_info().rss
            await self._load(harmed, plan.kills)  # Last, since a new worker would hide an old one's leak
            outcome.growth = (grown + max(0, front.memory_info().rss - front_bytes)) / outcome.warm_bytes
        if outcome.growth >= MAX_GROWTH:
            outcome.problems.append(f"Memory grew by {outcome.growth:.1%}.")
        return outcome

    async def _load(self, count: int, kills: int = 0) -> None:
        turns, harm_at = iter(range(count)), {count * (2 * kill + 1) // (2 * kills) for kill in range(kills)}

        async def client() -> None:
            for turn in turns:
                while not self._is_well.is_set():
                    await self._is_well.wait()
                if turn in harm_at:
                    await self._harm()
                await self._one(next(self._numbers))

        await asyncio.gather(*(client() for _ in range(self._plan.clients)))
        await self._until("Pages, streams or conversations are still held", self._is_idle)
        await asyncio.sleep(IDLE_SECONDS + 0.5)  # Memory is read once the server has given back what is free.
        progress(f"{self._outcome.counts['requests']} requests, {resident_bytes(self._server) / 1e6:.0f} MB")

    async def _one(self, number: int) -> None:
        """The number and the seed decide all that it does."""
        chance, recoveries = random.Random(f"{self._plan.seed} {number}"), self._recoveries
        [(case, solo)] = chance.choices(self._solo, [case.weight for case, _ in self._solo])
        [conduct] = chance.choices(list(_CONDUCT), list(_CONDUCT.values()))
        counts, problem = self._outcome.counts, None
        counts.update(["requests", conduct])
        try:
            async with asyncio.timeout(self._plan.patience):
                if conduct == "random events":
                    await babble(self._http, chance, self._media)
                elif conduct == "bad input":
                    await ask(self._http, spoiled(case, chance))
                elif conduct == "hang-up":
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(
                            ask(self._http, case, hangs_up=True), chance.choice([0.01, 0.1, 5])
                        )
                else:
                    answer = await ask(self._http, case, pause=1.5 * (conduct == "slow reader"))
                    counts["compared"] += 1
                    problem = None if answer == solo else f"it gave {answer}, but alone {solo}"
        except Refused as refusal:
            is_lost = refusal.status == 503 and (self._recoveries > recoveries or not self._is_well.is_set())
            counts.update(["lost with a worker"] * is_lost + ["429"] * (refusal.status == 429))
            if not (is_lost or refusal.status == 429 or (conduct == "bad input" and refusal.status < 500)):
                problem = str(refusal)
        except Exception as error:
            problem = "it never ended" if isinstance(error, TimeoutError) else repr(error)
        if problem:
            self._outcome.problems.append(f"Request {number} ({conduct}, {case.path}): {problem}")

    async def _harm(self) -> None:
        """By turns, the worker is killed and frozen."""
        self._is_well.clear()
        outcome, began = self._outcome, time.monotonic()
        (worker,) = psutil.Process(self._server.pid).children()
        (worker.suspend if outcome.counts["kills"] % 2 else worker.kill)()
        outcome.counts["kills"] += 1
        await self._until("/health never told of a lost worker", lambda: self._has_health(503))
        outcome.slowest_notice = max(outcome.slowest_notice, time.monotonic() - began)
        await self._until("The worker never came back", lambda: self._has_health(200))
        self._recoveries += 1
        self._is_well.set()

    async def _has_health(self, status: int) -> bool:
        return (await self._http.get("/health")).status_code == status

    async def _is_idle(self) -> bool:
        families = text_string_to_metric_families((await self._http.get("/metrics")).text)
        held = [sample.value for family in families for sample in family.samples if sample.name in _HELD]
        return len(held) >= len(_HELD) and not any(held)

    async def _until(self, problem: str, condition: Callable[[], Awaitable[bool]]) -> None:
        deadline = time.monotonic() + self._plan.patience
        while not await condition():
            if time.monotonic() > deadline:
                return self._outcome.problems.append(f"{problem} after {self._plan.patience:g} s.")
            await asyncio.sleep(0.1)
