"""The handle through which model code uses a decoder."""

import asyncio
from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol, Self

import numpy as np
from torch import Tensor

from antiphon.engine.batch import Feed, Output
from antiphon.engine.owner import Owner
from antiphon.engine.scheduler import Scheduler, missing_embeds
from antiphon.engine.sequence import CachedSequence
from antiphon.engine.span import Embeds, Mask, Row, Span, rows_of
from antiphon.kernels.paged import pages_for
from antiphon.protocol.errors import InvalidRequest, LimitExceeded


class Context(Protocol):
    """As much of a `Kv` as writing text needs."""

    cached_rows: int

    async def feed(self, *spans: Span, outputs: int = 1) -> Output: ...

    async def tapped(self, indices: Sequence[int]) -> Tensor: ...

    def fork(self) -> "Context": ...

    def close(self) -> None: ...


class Snapshot(NamedTuple):
    """A sequence's cache, in a form that any copy of its decoder can take in."""

    keys: Tensor
    values: Tensor
    next_position: int


class Kv:
    """A growing sequence. It may lose its pages at any pause, and gets them back unnoticed."""

    def __init__(self, scheduler: Scheduler, owner: Owner) -> None:
        self._scheduler = scheduler
        self._owner = owner
        siblings = sum(isinstance(other, Kv) and other._scheduler is scheduler for other in owner.caches)
        self._sequence = CachedSequence(scheduler.pool, scheduler.decoder, owner, siblings)
        self.next_position = 0
        self._reach = array("q")  # Each row's largest position. Those in `rows` do not follow a shift.
        self.cached_rows = 0  # How many rows of the first feed came from the prefix cache
        scheduler.sequences.add(self._sequence)
        owner.caches.add(self)

    def __len__(self) -> int:
        return len(self._sequence.rows)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._sequence.release()
        self._scheduler.sequences.discard(self._sequence)
        self._owner.caches.discard(self)
        self._scheduler.wake()

    async def feed(self, *spans: Span, outputs: int = 1) -> Output:
        """Append the spans, and return the states and logits of their last `outputs` rows."""
        before = len(rows := self._sequence.rows)
        for span in spans:
            self._append(span)
        assert outputs <= len(rows) - max(before, self._sequence.memory_rows)
        return await self._compute(outputs, write_from=len(rows), is_first=before == 0)

    async def probe(self, span: Span) -> Tensor:
        """The states of a full span of embeds, were it to come next. The sequence stays as it is."""
        assert span.mask is Mask.FULL and span.embeds and not span.embeds.compute
        count, sequence = len(span.tokens), self._sequence
        if span.positions is None:
            span = replace(span, positions=range(self.next_position, self.next_position + count))
        self._check(span, 1 + int(np.asarray(span.positions).max()))
        output = await self._compute(0, write_from=len(self), probe=span)
        if sequence.edited:  # Others keep their spare pages for the next probe, until memory is short.
            sequence.rewind(len(self))
        return output.hidden

    async def tapped(self, indices: Sequence[int]) -> Tensor:
        """These rows' states at the decoder's tap. They are cached, so a prefix hit supplies them too."""
        if self._sequence.computed < len(self):
            await self._compute(0, write_from=len(self))
        return self._scheduler.decoder.tapped(self._sequence.pages, indices)

    async def export(self) -> Snapshot:
        if self._sequence.computed < len(self):
            await self._compute(0, write_from=len(self))
        return Snapshot(
            *self._scheduler.decoder.read_rows(self._sequence.pages, len(self)), self.next_position
        )

    @classmethod
    def restore(cls, scheduler: Scheduler, owner: Owner, snapshot: Snapshot) -> "Kv":
        """It can only grow from there. The snapshot is kept, to stand in for the rows after a preemption."""
        kv, (keys, values, next_position) = cls(scheduler, owner), snapshot
        if count := keys.shape[1]:
            kv._sequence.rows = [Row(0, None, 0, 0, None)] * count
            kv._sequence.origin = count, partial(scheduler.decoder.write_rows, keys=keys, values=values)
            kv._reach.extend([next_position - 1] * count)
        kv.next_position = next_position
        return kv

    def fork(self) -> "Kv":
        """A copy that shares pages with this one until either writes to them."""
        other = Kv(self._scheduler, self._owner)
        other._sequence.copy_from(self._sequence)
        other._reach = self._reach[:]
        other.next_position, other.cached_rows = self.next_position, self.cached_rows
        return other

    async def cut(self, start: int, stop: int | None = None) -> None:
        """Remove rows. Those after them keep their keys, values and positions: see `shift`."""
        sequence, stop = self._sequence, len(self) if stop is None else stop
        assert sequence.memory_rows <= start <= stop <= len(self)
        assert not sequence.origin or sequence.origin[0] <= start
        assert start == 0 or not sequence.rows[start - 1].sees_ahead, "A full span is cut whole."
        if start < stop < len(self):
            await self._edit(start)
            self._scheduler.decoder.move(sequence.pages, range(stop, len(self)), start)
        del sequence.rows[start:stop], self._reach[start:stop]
        sequence.rewind(len(self))
        self._count_positions()

    async def rewrite(self, start: int, stop: int, span: Span) -> None:
        """Like `cut`, but the span takes the rows' place, computed on those before it alone."""
        sequence, later, end = self._sequence, self._sequence.rows[stop:], start + len(span.tokens)
        later_reach = self._reach[stop:]
        if end > stop:
            await self.feed(Span([0] * (end - stop)), outputs=0)  # Only for their pages
        await self._edit(start)
        self._scheduler.decoder.move(sequence.pages, range(stop, stop + len(later)), end)
        del sequence.rows[start:], self._reach[start:]
        sequence.computed = start
        self._count_positions()
        await self.feed(span, outputs=0)
        sequence.rows += later
        self._reach += later_reach
        sequence.computed = len(self)
        sequence.rewind(len(self))
        self._count_positions()

    async def shift(self, start: int, distance: int) -> None:
        """Add `distance` to the positions of the rows from `start` on, by rotating their keys."""
        await self._edit(start)
        sequence = self._sequence
        self._scheduler.decoder.turn(sequence.pages, range(start, len(self)), distance)
        np.asarray(self._reach)[start:] += distance
        self._count_positions()

    def _count_positions(self) -> None:
        self.next_position = 1 + int(np.max(self._reach, initial=-1))

    async def _edit(self, start: int) -> None:
        await self._compute(0, write_from=start)
        self._sequence.edited = True

    def _check(self, span: Span, next_position: int) -> None:
        """Whatever could fail a batch is refused here, where it harms only its own request."""
        decoder, count = self._scheduler.decoder, len(span.tokens)
        assert not span.second_set or decoder.has_second_set
        if span.embeds:
            self._check_shape(span.embeds, count)
        elif count and not 0 <= min(span.tokens) <= max(span.tokens) < decoder.vocabulary:
            raise InvalidRequest(f"Token ids must be between 0 and {decoder.vocabulary - 1}.", "prompt")
        # One page is spare, for copying a shared page before writing to it.
        if next_position > decoder.max_positions or pages_for(len(self) + count) >= self._scheduler.pool.size:
            raise LimitExceeded(f"The sequence is over the limit of {decoder.max_positions} tokens.")

    def _append(self, span: Span) -> None:
        sequence, rows = self._sequence, rows_of(span, self.next_position)
        reach = [row.position if isinstance(row.position, int) else max(row.position) for row in rows]
        next_position = max(self.next_position, 1 + max(reach)) if reach else self.next_position
        self._check(span, next_position)
        if span.mask is Mask.MEMORY:
            assert len(self) == sequence.memory_rows, "Memory comes first."
            sequence.memory_rows += len(rows)
        sequence.rows += rows
        self._reach.extend(reach)
        self.next_position = next_position

    def _check_shape(self, embeds: Embeds, rows: int) -> None:
        expected = [(rows, width) for width in self._scheduler.decoder.input_widths]
        if embeds.rows is not None and embeds.rows.shape not in expected:
            raise ValueError(f"Embeds are shaped {tuple(embeds.rows.shape)}, not {expected[0]}.")

    async def _fill(self, embeds: Embeds) -> None:
        assert embeds.compute
        embeds.rows = await embeds.compute()
        self._check_shape(embeds, 1 + max(row.source for row in self._sequence.rows if row.embeds is embeds))

    async def _compute(
        self, outputs: int, write_from: int, is_first: bool = False, probe: Span | None = None
    ) -> Output:
        while True:
            future = asyncio.get_running_loop().create_future()
            feed = Feed(self._sequence, outputs, self._owner.deadline(), write_from, future, probe)
            self._scheduler.submit(feed)
            output = await future
            if is_first:
                self.cached_rows, is_first = feed.cached, False
            if output is not None:
                return output
            async with asyncio.TaskGroup() as together:
                for embeds in missing_embeds(self._sequence):
                    together.create_task(self._fill(embeds))
