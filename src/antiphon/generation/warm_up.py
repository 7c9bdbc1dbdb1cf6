"""Runs a decoder's steps of every size, since a GPU compiles a kernel for each when it first meets it."""

import asyncio
from contextlib import ExitStack, closing

from antiphon.engine.kv import Context
from antiphon.engine.span import Span

_ROWS = [2**power for power in range(13)]
_SEQUENCES = 128


async def rehearse_steps(kv: Context, room: int) -> None:
    """Chunks of up to `room` rows after what `kv` holds, and then a crowded step of decoding."""
    for token, rows in enumerate(rows for rows in _ROWS if rows < 2 * room):
        with closing(kv.fork()) as fork:
            await fork.feed(
                Span([token] * min(rows, room))
            )  # Each its own, or the prefix cache would answer.
    with ExitStack() as stack:
        forks = [stack.enter_context(closing(kv.fork())) for _ in range(_SEQUENCES)]
        await asyncio.gather(*(fork.feed(Span([token])) for token, fork in enumerate(forks)))
