"""Runs the rows that the scheduler chose through a decoder, and answers those who asked."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from antiphon.engine.owner import Owner
from antiphon.engine.sequence import CachedSequence
from antiphon.engine.span import Row, axes
from antiphon.kernels.paged import Run
from antiphon.kernels.transfer import upload
from antiphon.nn.decoder import Decoder


@dataclass(frozen=True)
class Output:
    hidden: Tensor  # (rows, width), after the final norm
    logits: Tensor  # (rows, vocabulary), float32
    is_pending: bool = False  # The step has only been launched, so reading these will wait for it.


@dataclass(eq=False)
class Feed:
    """A wish to have all of a sequence's rows computed. It ends early, with None, if embeds are missing."""

    sequence: CachedSequence
    outputs: int  # How many of the last rows to return
    deadline: float
    write_from: int  # Pages from this row on must end up private
    done: asyncio.Future[Output | None]
    is_probe: bool = False  # Its outputs will be dropped from the cache, and need no logits.
    submitted: float = field(default_factory=time.monotonic)
    cached: int = 0
    hidden: list[Tensor] = field(default_factory=list)

    @property
    def owner(self) -> Owner:
        return self.sequence.owner

    @property
    def remaining(self) -> int:
        return len(self.sequence.rows) - self.sequence.computed

    @property
    def is_ready_probe(self) -> bool:
        """A probe whose cache was preempted is first rebuilt like any prompt."""
        return self.is_probe and self.remaining <= self.outputs


@dataclass(frozen=True)
class Chunk:
    feed: Feed
    run: Run

    @classmethod
    def of(cls, feed: Feed, rows: int) -> "Chunk":
        return cls(feed, Run(feed.sequence.pages, feed.sequence.computed, rows))

    @property
    def rows(self) -> list[Row]:
        return self.feed.sequence.rows[self.run.start : self.run.start + self.run.rows]


def _joined(parts: list[Tensor]) -> Tensor:
    """A step's weights have emptied the CPU's caches, so even a call to torch that does nothing is dear."""
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _parted(rows: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    return [rows] if len(sizes) == 1 else rows.split_with_sizes(sizes)


def _inputs(decoder: Decoder, chunks: list[Chunk]) -> Tensor:
    pieces, made = [], cache(lambda make: make())  # Several sequences may be fed the same rows.
    for embeds, rows in groupby((row for chunk in chunks for row in chunk.rows), lambda row: row.embeds):
        sources = [row.source for row in rows]
        if embeds is None:
            pieces.append(decoder.embed(sources))
        else:
            table = made(embeds.make) if embeds.make else embeds.rows
            assert table is not None
            is_whole = sources[-1] - sources[0] == len(sources) - 1  # Unless rows were cut from it
            index = slice(sources[0], sources[-1] + 1) if is_whole else upload(sources, decoder.device)
            pieces.append(table[index])
    widest = max(piece.shape[1] for piece in pieces)
    return _joined(
        [pad(piece, (0, widest - piece.shape[1])) if piece.shape[1] < widest else piece for piece in pieces]
    )


def _run(decoder: Decoder, chunks: list[Chunk]) -> dict[Feed, Tensor]:
    chunks = [chunk for chunk in chunks if chunk.run.rows]
    memories = [chunk for chunk in chunks if chunk.run.start < chunk.feed.sequence.memory_rows]
    if memories:
        decoder.remember(_inputs(decoder, memories), [chunk.run for chunk in memories])
    chunks = [chunk for chunk in chunks if chunk.run.start >= chunk.feed.sequence.memory_rows]
    if not chunks:
        return {}
    places = [
        (
            chunk.feed.sequence.memory_rows,
            index + 1 + row.sees_ahead,
            row.is_second_set,
            *axes(row.position),
        )
        for chunk in chunks
        for index, row in enumerate(chunk.rows, chunk.run.start)
    ]
    columns = np.array(places, dtype=np.int64).T.copy()
    first, stop, is_second_set = columns[:3]
    positions = columns[3] if (columns[3:] == columns[3]).all() else columns[3:].T
    hidden = decoder.forward(
        _inputs(decoder, chunks), positions, [chunk.run for chunk in chunks], first, stop, is_second_set
    )
    parts = _parted(hidden, [chunk.run.rows for chunk in chunks])
    return {chunk.feed: part for chunk, part in zip(chunks, parts, strict=True)}


def _last(rows: Tensor, count: int) -> Tensor:
    return rows if count >= rows.shape[0] else rows[-count:]


def _answer(decoder: Decoder, chunks: list[Chunk], hidden: dict[Feed, Tensor]) -> None:
    """All that can fail comes before any change, so that a batch can be tried again in parts."""
    wanted = {
        chunk.feed: [*chunk.feed.hidden, _last(hidden[chunk.feed], count)]
        for chunk in chunks
        if (count := chunk.feed.outputs - chunk.feed.remaining + chunk.run.rows) > 0
    }
    outputs = _outputs(
        decoder, {c.feed: wanted.get(c.feed, []) for c in chunks if c.feed.remaining == c.run.rows}
    )
    for chunk in chunks:
        feed = chunk.feed
        feed.sequence.computed += chunk.run.rows
        feed.sequence.publish()
        feed.hidden = wanted.get(feed, [])
        if feed in outputs:
            feed.done.set_result(outputs[feed])


def _outputs(decoder: Decoder, finished: dict[Feed, list[Tensor]]) -> dict[Feed, Output]:
    scored = [feed for feed in finished if feed.outputs and not feed.is_probe]
    outputs = {
        feed: Output(torch.cat(parts) if parts else torch.empty(0), torch.empty(0))
        for feed, parts in finished.items()
        if not feed.outputs or feed.is_probe
    }
    if scored:
        states = _joined([part for feed in scored for part in finished[feed]])
        logits, sizes = decoder.logits(states).float(), [feed.outputs for feed in scored]
        for feed, hidden, scores in zip(scored, _parted(states, sizes), _parted(logits, sizes), strict=True):
            outputs[feed] = Output(hidden, scores, decoder.runs_behind)
    return outputs


def compute(decoder: Decoder, chunks: list[Chunk]) -> None:
    _answer(decoder, chunks, _run(decoder, chunks))
