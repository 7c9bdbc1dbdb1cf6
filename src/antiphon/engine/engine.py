"""The compute loop: always run the network whose work is most urgent."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from antiphon.engine.batcher import Batcher, CallQueue, In, Out
from antiphon.engine.headway import Headway
from antiphon.engine.memory import Blocks, divide
from antiphon.engine.owner import Owner, Urgency
from antiphon.engine.pages import PagePool
from antiphon.engine.probes import Probes
from antiphon.engine.right_of_way import RightOfWay
from antiphon.engine.scheduler import STALLED_SECONDS, Scheduler
from antiphon.engine.trace import Trace
from antiphon.nn.decoder import Decoder

# Turns of the event loop between steps: enough for a result to reach the stages downstream, and
# for them to ask for their own work in time to be considered.
_SETTLE_TURNS = 5
_DECODE_ROWS = 8  # A decoding step may check a few guesses too, and wants the logits of each.
_PROBE_CHUNKS = 4  # A larger batch of probes would be no more efficient, and would keep newcomers waiting.


_Queue = Scheduler | Probes | CallQueue[Any, Any]


class Engine:
    """Steps run on the event loop's own thread, so request logic never sees one half done."""

    def __init__(
        self,
        max_sequences: int,
        chunk_rows: int,
        max_idle_bytes: int | None = None,
        later_sequences: int | None = None,
        trace: Trace | None = None,
    ) -> None:
        """`max_idle_bytes` keeps old prefixes from filling a cache that was sized for one long context."""
        self._max_idle_bytes = max_idle_bytes
        self._max_sequences = max_sequences
        self._later_sequences = later_sequences  # For every decoder after the first
        self.trace = trace
        self.chunk_rows = chunk_rows
        self.blocks, self._device = Blocks(0), torch.device("cpu")
        self.right_of_way, self.headway = RightOfWay(), Headway()
        self.schedulers: list[Scheduler] = []
        self._queues: dict[_Queue, str] = {}  # With their names in a trace
        self._work = asyncio.Event()
        self._serving = Urgency.NONE  # The least urgent for whom the next step is taken

    def add_decoder(self, decoder: Decoder, name: str = "decoder") -> Scheduler:
        most = (self._later_sequences if self.schedulers else None) or self._max_sequences
        scheduler = Scheduler(decoder, self.schedulers, most, self.chunk_rows, self.wake)
        self.schedulers.append(scheduler)
        self._queues |= {scheduler: name, Probes(scheduler, _PROBE_CHUNKS * self.chunk_rows): "probes"}
        return scheduler

    def add_network(
        self,
        run: Callable[[list[In]], Sequence[Out]],
        max_batch: int = 1,
        size: Callable[[In], int] = lambda _: 1,
        name: str = "network",
    ) -> Batcher[In, Out]:
        """A batch is one item, or several whose sizes add up to at most `max_batch`."""
        batcher = Batcher(run, max_batch, size, self.wake)
        self.add_queue(batcher, name)
        return batcher

    def add_queue(self, queue: CallQueue[Any, Any], name: str) -> None:
        self._queues[queue] = name

    def wake(self) -> None:
        self._work.set()

    def allocate(self) -> None:
        """Give the decoders their cache, once all have been added."""
        if not (decoders := [scheduler.decoder for scheduler in self.schedulers]):
            return
        self._device = decoders[0].device
        division = divide([each.page_bytes for each in decoders], [each.share for each in decoders])
        memory = torch.empty(division.blocks * division.block_bytes, dtype=torch.uint8, device=self._device)
        self.blocks = Blocks(division.blocks)
        for scheduler, count in zip(self.schedulers, division.pages_a_block, strict=True):
            stride = division.block_bytes // count
            scheduler.decoder.attach(memory.view(-1, stride))
            # Prefixes keep to their decoder's share, so that one stage's cannot crowd out another's.
            max_idle = min(scheduler.decoder.share, (self._max_idle_bytes or len(memory)) // stride)
            scheduler.pool = PagePool(self.blocks, count, max_idle)

    async def run(self) -> None:
        while True:
            for _ in range(_SETTLE_TURNS):
                await asyncio.sleep(0)
            busy = [(queue, waiting) for queue in self._queues if (waiting := queue.pending())]
            if len(busy) > 1:
                busy.sort(key=lambda each: min(work.deadline for work in each[1]))
            owners = {
                queue: {work.owner: work.owner.urgency() for work in waiting} for queue, waiting in busy
            }
            if await self._serve_the_urgent(owners):
                continue
            self._serving = Urgency.NONE
            if not any(map(self._take_turn, owners)):
                # Memory also comes free when its holder stalls.
                await self._wait_for_work(STALLED_SECONDS / 4 if busy else None)

    async def _wait_for_work(self, seconds: float | None) -> None:
        self._work.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._work.wait()

    async def _serve_the_urgent(self, owners: dict[_Queue, dict[Owner, Urgency]]) -> bool:
        """Take a step for them, or wait a moment for their next one. False if it is the others' turn."""
        way, least = self.right_of_way, max((max(each.values()) for each in owners.values()), default=-1)
        for urgency in way.holders():
            self._serving = urgency
            for queue, waiting in owners.items():
                if min(waiting.values()) <= urgency and self._take_turn(queue):
                    way.expect(owner for owner, own in waiting.items() if own <= urgency)
                    if urgency < least or queue.pending():  # Even an equal must not wait for ever.
                        way.charge(urgency)
                    return True
            if urgency < least and (seconds := way.pause(urgency)) > 0:
                await self._wait_for_work(seconds)
                way.charge(urgency)
                return True
        return False

    def _take_turn(self, queue: _Queue) -> bool:
        """What a queue still holds is put off, so that a backlog takes half the time and not all of it."""
        started = time.monotonic()
        step = partial(queue.step, self._serving) if isinstance(queue, Scheduler) else queue.step
        self.headway.step = threading.get_ident(), started
        has_run = self._traced_step(queue, step, self.trace) if self.trace else step()
        self.headway.step = None
        if not has_run:
            return False
        if (backlog := queue.pending()) and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # So far, the step has only been launched.
        now = time.monotonic()
        spent = now - started
        self.right_of_way.note_step(self._serving, spent)
        for work in backlog:
            work.deadline = max(work.deadline, min(work.deadline + 2 * spent, now + spent))
        return True

    def _traced_step(self, queue: _Queue, step: Callable[[], bool], trace: Trace) -> bool:
        started, name = time.monotonic(), self._queues[queue]
        waiting: list[Any] = list(queue.pending())
        remaining = {feed: feed.remaining for feed in waiting} if isinstance(queue, Scheduler) else {}
        if not step():
            return False
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        facts = {"batch": sum(work.done.done() for work in waiting), "waiting": len(waiting)}
        if remaining:
            rows = {
                feed: before - feed.remaining for feed, before in remaining.items() if before > feed.remaining
            }
            is_prefill = any(remaining[feed] > min(feed.outputs, _DECODE_ROWS) for feed in rows)
            name = "prefill" if is_prefill else "decode" if rows else "look-up"
            facts |= {"batch": len(rows), "rows": sum(rows.values())}
        trace.step(self._queues[queue], name, started, time.monotonic(), **facts)
        return True
