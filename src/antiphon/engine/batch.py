"""Runs the rows that the scheduler chose through a decoder, and answers those who asked."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from antiphon.engine.draws import Scores
from antiphon.engine.owner import Owner
from antiphon.engine.sequence import CachedSequence
from antiphon.engine.span import Row, Span, axes
from antiphon.kernels.paged import Run
from antiphon.kernels.transfer import upload
from antiphon.nn.decoder import Decoder


class Output(NamedTuple):
    hidden: Tensor  # (rows, width), after the final norm
    logits: Tensor  # (rows, vocabulary), float32
    is_pending: bool = False  # The step has only been launched, so reading these will wait for it.

    def scores(self, row: int = -1) -> Scores:
        """A row of logits, for a `TokenDraw`. It holds on to those of its whole batch."""
        if self.logits.is_cpu and not self.is_pending:
            return self.logits.numpy()[row]
        return self.logits if self.logits.shape[0] == 1 else self.logits[row][None]

    def kept_scores(self) -> Scores:
        """The last row, with memory of its own."""
        scores = self.scores()
        return scores.clone() if isinstance(scores, Tensor) else scores.copy()


@dataclass(eq=False, slots=True)
class Feed:
    """A wish to have all of a sequence's rows computed. It ends early, with None, if embeds are missing."""

    sequence: CachedSequence
    outputs: int  # How many of the last rows to return
    deadline: float
    write_from: int  # Pages from this row on must end up private
    done: asyncio.Future[Output | None]
    probe: Span | None = None  # Computed after the rows, on spare pages, and never part of them
    submitted: float = field(default_factory=time.monotonic)
    cached: int = 0
    was_passed_over: bool = False  # It was urgent, and yet had no slot in an urgent step.
    hidden: list[Tensor] = field(default_factory=list)

    @property
    def owner(self) -> Owner:
        return self.sequence.owner

    @property
    def remaining(self) -> int:
        return len(self.sequence.rows) - self.sequence.computed

    @property
    def probe_rows(self) -> int:
        """Those that need spare pages now."""
        return len(self.probe.tokens) if self.probe and not self.remaining else 0

    @property
    def is_ready_probe(self) -> bool:
        """A probe whose cache was preempted is first rebuilt like any prompt."""
        return self.probe is not None and not self.remaining


@dataclass(slots=True)  # Not frozen, which would triple the cost of making one for each token
class Chunk:
    feed: Feed
    run: Run

    @classmethod
    def of(cls, feed: Feed, rows: int) -> "Chunk":
        return cls(feed, Run(feed.sequence.pages, feed.sequence.computed, rows))


def _joined(parts: list[Tensor]) -> Tensor:
    """A step's weights have emptied the CPU's caches, so even a call to torch that does nothing is dear."""
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _parted(rows: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    return [rows] if len(sizes) == 1 else rows.split_with_sizes(sizes)


def _inputs(decoder: Decoder, rows: list[Row]) -> Tensor:
    pieces = []
    for embeds, alike in groupby(rows, attrgetter("embeds")):
        sources = [row.source for row in alike]
        if embeds is None:
            pieces.append(decoder.embed(sources))
        else:
            table = embeds.make() if embeds.make else embeds.rows
            assert table is not None
            is_whole = sources[-1] - sources[0] == len(sources) - 1  # Unless rows were cut from it
            index = slice(sources[0], sources[-1] + 1) if is_whole else upload(sources, decoder.device)
            pieces.append(table[index])
    widest = max(piece.shape[1] for piece in pieces)
    return _joined(
        [pad(piece, (0, widest - piece.shape[1])) if piece.shape[1] < widest else piece for piece in pieces]
    )


def _rows(chunks: list[Chunk]) -> list[Row]:
    return [
        row
        for each in chunks
        for row in each.feed.sequence.rows[each.run.start : each.run.start + each.run.rows]
    ]


def _forward(decoder: Decoder, chunks: list[Chunk]) -> Tensor:
    rows, runs = _rows(chunks), [chunk.run for chunk in chunks]
    _, _, places, sees_ahead, _, is_second_set = zip(*rows, strict=True)
    first = [chunk.feed.sequence.memory_rows for chunk in chunks for _ in range(chunk.run.rows)]
    stop = [index + 1 for run in runs for index in range(run.start, run.start + run.rows)]
    columns = np.array([first, stop, sees_ahead, is_second_set], np.int64)
    is_plain = all(isinstance(place, int) for place in places)
    positions = np.array(places if is_plain else [*map(axes, places)], np.int64)
    if not is_plain and (positions == positions[:, :1]).all():
        positions = positions[:, 0].copy()
    return decoder.forward(
        _inputs(decoder, rows), positions, runs, columns[0], columns[1] + columns[2], columns[3]
    )


def _run(decoder: Decoder, chunks: list[Chunk]) -> dict[Feed, Tensor]:
    chunks = [chunk for chunk in chunks if chunk.run.rows]
    memories = [chunk for chunk in chunks if chunk.run.start < chunk.feed.sequence.memory_rows]
    if memories:
        decoder.remember(_inputs(decoder, _rows(memories)), [chunk.run for chunk in memories])
    chunks = [chunk for chunk in chunks if chunk.run.start >= chunk.feed.sequence.memory_rows]
    if not chunks:
        return {}
    parts = _parted(_forward(decoder, chunks), [chunk.run.rows for chunk in chunks])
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
        decoder,
        {
            c.feed: wanted.get(c.feed, [])
            for c in chunks
            if c.feed.remaining == c.run.rows and not c.feed.probe
        },
    )
    for chunk in chunks:
        feed = chunk.feed
        feed.sequence.computed += chunk.run.rows
        feed.sequence.publish()
        feed.hidden = wanted.get(feed, [])
        if feed in outputs:
            feed.done.set_result(outputs[feed])


def _outputs(decoder: Decoder, finished: dict[Feed, list[Tensor]]) -> dict[Feed, Output]:
    scored = [feed for feed in finished if feed.outputs]
    outputs = {feed: Output(torch.empty(0), torch.empty(0)) for feed in finished if not feed.outputs}
    if scored:
        states = _joined([part for feed in scored for part in finished[feed]])
        logits, sizes = decoder.logits(states).float(), [feed.outputs for feed in scored]
        for feed, hidden, scores in zip(scored, _parted(states, sizes), _parted(logits, sizes), strict=True):
            outputs[feed] = Output(hidden, scores, decoder.runs_behind)
    return outputs


def _decode(decoder: Decoder, chunks: list[Chunk]) -> None:
    """The usual step, in which each sequence has one row and wants its logits"""
    hidden, sizes = _forward(decoder, chunks), [1] * len(chunks)
    logits = decoder.logits(hidden).float()
    for chunk, state, scores in zip(chunks, _parted(hidden, sizes), _parted(logits, sizes), strict=True):
        chunk.feed.sequence.computed += 1
        chunk.feed.sequence.publish()
        chunk.feed.done.set_result(Output(state, scores, decoder.runs_behind))


def compute(decoder: Decoder, chunks: list[Chunk]) -> None:
    if all(chunk.run.rows == chunk.feed.outputs == chunk.feed.remaining == 1 for chunk in chunks):
        _decode(decoder, chunks)
    else:
        _answer(decoder, chunks, _run(decoder, chunks))


def compute_probes(decoder: Decoder, chunks: list[Chunk]) -> None:
    """A picture is thousands of rows at each of its steps, so nothing here is done row by row."""
    inputs, positions, places, made = [], [], [], cache(lambda make: make())
    for chunk in chunks:
        span, run = chunk.feed.probe, chunk.run
        assert span and span.embeds
        rows = made(span.embeds.make) if span.embeds.make else span.embeds.rows
        assert rows is not None
        inputs.append(rows)
        positions.append(np.asarray(span.positions, np.int64))
        columns = np.zeros((3, run.rows), np.int64)
        columns[0], columns[1] = chunk.feed.sequence.memory_rows, run.start + run.rows
        columns[2, span.second_set.start : span.second_set.stop] = 1
        places.append(columns)
    runs = [chunk.run for chunk in chunks]
    hidden = decoder.forward(
        _joined(inputs), np.concatenate(positions), runs, *np.concatenate(places, axis=1)
    )
    for chunk, part in zip(chunks, _parted(hidden, [run.rows for run in runs]), strict=True):
        chunk.feed.done.set_result(Output(part, torch.empty(0)))
