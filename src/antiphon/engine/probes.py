"""Batches the blocks that are computed against a cache and then dropped, such as denoising steps."""

import asyncio
import time
from collections import defaultdict

import torch

from antiphon.engine.batch import Feed
from antiphon.engine.scheduler import Scheduler

# A pause after each batch, as a share of its time. Requests that came meanwhile use it to ask for their work.
_PAUSE_SHARE, _LONGEST_PAUSE = 0.02, 0.05
_POLL_SECONDS = 0.001


class Probes:
    """A queue apart from text's, so that text gets many short steps between two long ones."""

    def __init__(self, scheduler: Scheduler, max_rows: int) -> None:
        self._scheduler = scheduler
        self._max_rows = max_rows
        self._resumes = self._due = 0.0
        self._launched: torch.cuda.Event | None = None

    def pending(self) -> list[Feed]:
        feeds = self._scheduler.pending(probes=True)
        for feed in feeds:
            feed.deadline = max(feed.deadline, self._due)
        return feeds

    def step(self) -> bool:
        # On a GPU, a batch that was launched behind the last would keep a newcomer waiting for both.
        is_running = bool(self._launched and not self._launched.query())
        if (started := time.monotonic()) < self._resumes or is_running:
            wait = max(self._resumes - started, _POLL_SECONDS)
            asyncio.get_running_loop().call_later(wait, self._scheduler.wake)
            return False
        is_awaited, device = bool(self._scheduler.pending()), self._scheduler.decoder.device
        if not self._scheduler.run_whole(self._choose(0 if is_awaited else self._max_rows)):
            return False
        if device.type == "cuda":
            self._launched = torch.cuda.current_stream(device).record_event()
            if is_awaited:
                self._launched.synchronize()  # To learn how long it took
        now = time.monotonic()
        self._due = now + (now - started)  # Other work may have as long as this took.
        self._resumes = now + min(_PAUSE_SHARE * (now - started), _LONGEST_PAUSE)
        return True

    def _choose(self, room: int) -> list[Feed]:
        """Probes of the same rows go together: the eldest such group, and further ones that fit."""
        groups: defaultdict[object, list[Feed]] = defaultdict(list)
        for feed in sorted(self.pending(), key=lambda feed: feed.sequence.seniority):
            groups[feed.probe and feed.probe.embeds].append(feed)
        chosen: list[Feed] = []
        for group in groups.values():
            room -= sum(feed.probe_rows for feed in group)
            if chosen and room < 0:
                break
            chosen += group
        return chosen
