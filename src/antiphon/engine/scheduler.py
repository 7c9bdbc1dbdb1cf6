"""Continuous batching for a decoder: who gets a slot in the next step, and memory."""

import time
from collections.abc import Callable
from operator import attrgetter

from antiphon.engine.batch import Chunk, Feed, compute, compute_probes
from antiphon.engine.batcher import run_together
from antiphon.engine.owner import Urgency
from antiphon.engine.pace import Pace
from antiphon.engine.pages import PagePool
from antiphon.engine.sequence import CachedSequence
from antiphon.engine.span import Embeds
from antiphon.kernels.paged import pages_for
from antiphon.nn.decoder import Decoder
from antiphon.protocol.caller import Lane
from antiphon.protocol.errors import Unavailable

STALLED_SECONDS = 1.0  # A sequence that asks for nothing this long loses its seniority.
_LONG_PROMPT_CHUNKS = 4
_SMALL_STEPS = 128
_EVEN_KEYS = 1024  # On a CPU, attending to about this many costs a row as much as the weights do.
_DEAREST_ROW = 8  # Fewer rows than this leaves would be bound by reading the weights.
_RIDERS_A_CHUNK = 32  # A step takes little longer for one decoding row in so many of a chunk.
_seniority = attrgetter("sequence.seniority")


def missing_embeds(sequence: CachedSequence) -> list[Embeds]:
    rows = sequence.rows[sequence.computed :]
    distinct = dict.fromkeys(row.embeds for row in rows)
    return [embeds for embeds in distinct if embeds and embeds.rows is None and not embeds.make]


def _claim(sequence: CachedSequence) -> tuple[int, tuple[float, int]]:
    """On memory. The lowest is the strongest."""
    owner = sequence.owner
    return 0 if owner.lane is Lane.LIVE else 1 if owner.is_small else 2, sequence.seniority


class Scheduler:
    pool: PagePool  # Set once the engine has divided its memory

    def __init__(
        self,
        decoder: Decoder,
        neighbours: list["Scheduler"],
        max_sequences: int,
        chunk_rows: int,
        wake: Callable[[], None],
    ) -> None:
        """`neighbours` are all who share its memory, itself among them."""
        self.decoder = decoder
        self._neighbours = neighbours
        self.sequences: set[CachedSequence] = set()
        self.wake = wake
        self.pace = Pace(decoder.device.type == "cpu")
        self.prefix_queries = self.prefix_hits = self.preemptions = self.waiting = 0
        self._max_sequences = max_sequences
        self._chunk_rows = chunk_rows
        self._feeds: list[Feed] = []

    def submit(self, feed: Feed) -> None:
        self._feeds.append(feed)
        self.wake()

    def pending(self, probes: bool = False) -> list[Feed]:
        waiting = []
        for feed in self._feeds:
            if feed.sequence not in self.sequences:  # Closed while it waited
                feed.done.cancel()
            elif not feed.done.done():
                waiting.append(feed)
        self._feeds, self.waiting = waiting, min(self.waiting, len(waiting))
        return [feed for feed in waiting if (feed.probe is not None and feed.is_ready_probe) == probes]

    def step(self, urgency: Urgency = Urgency.NONE) -> bool:
        """Run one batch, for those who are at least this urgent. False if they all wait for memory."""
        feeds = sorted(self.pending(), key=_seniority)
        chunks = self._schedule(feeds) if urgency is Urgency.NONE else self._schedule_urgent(feeds, urgency)
        self.waiting = len(feeds) - len(chunks)
        return self._execute(chunks, compute)

    def run_whole(self, probes: list[Feed]) -> bool:
        """Run these in one batch, as far as memory allows."""
        chunks: list[Chunk] = []
        for feed in sorted(probes, key=_seniority):
            if feed.is_ready_probe and self._admit(feed, chunks):
                chunks.append(Chunk.of(feed, feed.probe_rows))
        return self._execute(chunks, compute_probes)

    def _execute(self, chunks: list[Chunk], run: Callable[[Decoder, list[Chunk]], None]) -> bool:
        def attempt(part: list[Chunk]) -> None:
            with self.pace.step([chunk.run for chunk in part]):
                run(self.decoder, part)

        if chunks:
            run_together(chunks, attempt, lambda chunk, error: chunk.feed.done.set_exception(error))
        now = time.monotonic()
        for chunk in chunks:
            owner, chunk.feed.sequence.last_step = chunk.feed.owner, now
            owner.steps += 1
            owner.is_small &= owner.steps < _SMALL_STEPS
        return bool(chunks) or any(feed.done.done() for feed in self._feeds)

    def _schedule(self, seniors_first: list[Feed]) -> list[Chunk]:
        """Half the slots may go to answers that are urgent or still short, and the rest go by seniority."""
        if len(seniors_first) <= self._max_sequences:
            return self._fill(seniors_first, Urgency.NONE)
        ahead = [
            feed
            for feed in reversed(seniors_first)
            if feed.remaining == 1 and (feed.owner.is_small or feed.owner.urgency() is Urgency.NOW)
        ]
        ahead.sort(key=lambda feed: feed.owner.urgency())
        feeds = list(dict.fromkeys(ahead[: self._max_sequences // 2] + seniors_first))
        for feed in feeds[self._max_sequences :]:
            if feed.remaining == 1 and feed.owner.urgency() is Urgency.NONE:
                feed.owner.is_small = False  # Or a flood would all take turns, and all hold memory.
        if chunks := self._fill(feeds[: self._max_sequences], Urgency.NONE):
            return chunks
        # They all wait for memory, which may be held by stronger claims that have no slot.
        holders = [feed for feed in feeds[self._max_sequences :] if feed.sequence.pages]
        return self._fill(holders, Urgency.NONE)

    def _schedule_urgent(self, seniors_first: list[Feed], urgency: Urgency) -> list[Chunk]:
        """The shortest prompts go first, and only a few others' decoding rides along.

        What is left of a burst is late already, and must not make a newcomer late too.
        """
        urgent = dict.fromkeys(feed for feed in seniors_first if feed.owner.urgency() <= urgency)
        in_turn = sorted(urgent, key=attrgetter("remaining"))
        if any(feed.remaining > 1 and not feed.was_passed_over for feed in in_turn):
            in_turn = [feed for feed in in_turn if feed.remaining == 1 or not feed.was_passed_over]
        if not (chunks := self._fill(in_turn, urgency)):
            return []
        for feed in urgent.keys() - {chunk.feed for chunk in chunks}:
            feed.was_passed_over = True
        slots = min(self._max_sequences - len(chunks), self._chunk_rows // _RIDERS_A_CHUNK)
        for feed in [feed for feed in seniors_first if feed not in urgent and feed.remaining == 1][:slots]:
            if feed.remaining == 1 and self._admit(feed, chunks):  # Unless it has just lost its pages
                chunks.append(Chunk.of(feed, 1))
        return chunks

    def _fill(self, feeds: list[Feed], urgency: Urgency) -> list[Chunk]:
        """A step cannot be interrupted, so it is kept short for whoever comes next."""
        prompts = sum(feed.remaining > 1 for feed in feeds)
        budget = max(self._chunk_rows / 2 - (len(feeds) - prompts), self._chunk_rows / 4)
        if prompts == len(feeds) and self.decoder.device.type != "cpu":  # A CPU gains nothing by more rows.
            budget = self._chunk_rows
        chunks: list[Chunk] = []
        refused = None  # The strongest claim for which there was no memory
        for feed in feeds:
            sequence = feed.sequence
            has_slot = len(chunks) < self._max_sequences
            if has_slot and feed.write_from > sequence.computed and sequence.lacks_only_a_token():
                chunks.append(Chunk.of(feed, 1))
                continue
            prompts -= (is_prompt := feed.remaining > 1)
            if not has_slot or (is_prompt and budget < 1 and chunks):
                continue
            if refused and not sequence.pages and _claim(sequence) > refused:
                continue
            if not self._admit(feed, chunks, urgency):
                if not feed.done.done() and feed.owner.urgency() <= urgency:
                    refused = min(refused or _claim(sequence), _claim(sequence))
                continue
            is_long = feed.remaining > _LONG_PROMPT_CHUNKS * self._chunk_rows
            cost = min(1 + sequence.computed / max(_EVEN_KEYS, 4 * self._chunk_rows), _DEAREST_ROW)
            share = (budget / 2 if is_long and prompts else budget) / cost
            rows = min(feed.remaining, max(1, round(share)))
            if sequence.computed < sequence.memory_rows:
                rows = sequence.memory_rows - sequence.computed  # One projection a row: too cheap to split.
            elif rows:
                rows += sequence.rows[sequence.computed + rows - 1].sees_ahead
            budget -= rows * is_prompt * cost
            chunks.append(Chunk.of(feed, rows))
        return chunks

    def _admit(self, feed: Feed, scheduled: list[Chunk], urgency: Urgency = Urgency.NONE) -> bool:
        sequence, owner = feed.sequence, feed.owner
        is_new = not sequence.pages
        if is_new:
            sequence.adopt_prefix(len(sequence.rows) - feed.outputs)
            feed.hidden.clear()
        if owner.is_small and feed.remaining > self._chunk_rows + sequence.memory_rows:
            owner.is_small = False
        write_from = min(feed.write_from, sequence.computed)
        if owner.urgency() > urgency or not self._make_room(feed, write_from, scheduled):
            if is_new:
                sequence.rewind(0)
            return False
        sequence.reserve(write_from, feed.probe_rows)
        if is_new:
            feed.cached = sequence.computed
            owner.queued_seconds = owner.queued_seconds or time.monotonic() - feed.submitted
            self.prefix_queries += len(sequence.rows)
            self.prefix_hits += sequence.computed
        if missing_embeds(sequence):
            sequence.last_step = time.monotonic()
            feed.done.set_result(None)
            return False
        return True

    def _make_room(self, feed: Feed, write_from: int, scheduled: list[Chunk]) -> bool:
        sequence = feed.sequence
        while sequence.pages_lacking(write_from, feed.probe_rows) > self.pool.available:
            holders = [
                other
                for each in self._neighbours
                for other in each.sequences
                if other.pages and other is not sequence
            ]
            movable = [other for other in holders if not other.edited]
            busy = {chunk.feed.sequence for chunk in scheduled}
            if spare := [each for each in {*movable} - busy if len(each.pages) > pages_for(len(each.rows))]:
                max(spare, key=_claim).drop_spare_pages()
                continue
            if not movable:
                feed.done.set_exception(
                    Unavailable("The KV cache is full of sequences that cannot be moved.")
                )
                return False
            active = {other.sequence for each in self._neighbours for other in each._feeds}
            stalled_since = time.monotonic() - STALLED_SECONDS
            stalled = [other for other in movable if other not in active and other.last_step < stalled_since]
            victims = stalled or self._weaker(sequence, movable)
            if not (victims := [*{*victims} - busy]):
                return False
            max(victims, key=_claim).release()
            self.preemptions += 1
        return True

    def _weaker(self, sequence: CachedSequence, others: list[CachedSequence]) -> list[CachedSequence]:
        """The eldest of those with the weakest kind of claim yields to nobody, so long work always ends."""
        everyone = [other for each in self._neighbours for other in each.sequences]
        eldest = min(everyone, key=lambda other: (_claim(other)[0] < 2, _claim(other)))
        if sequence is eldest:
            return others
        return [other for other in others if other is not eldest and _claim(other) > _claim(sequence)]
