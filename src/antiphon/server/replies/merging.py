"""Reads several streams as one."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")


async def merge(streams: Sequence[AsyncIterator[Item]]) -> AsyncGenerator[tuple[int, Item], None]:
    """Each item as it comes, with its stream's index. No stream is read more than one item ahead."""
    if len(streams) == 1:  # A task for each item would double the cost of a token.
        async for item in streams[0]:
            yield 0, item
        return
    reading = {asyncio.ensure_future(anext(stream)): index for index, stream in enumerate(streams)}
    try:
        while reading:
            done, _ = await asyncio.wait(reading, return_when=asyncio.FIRST_COMPLETED)
            for read in done:
                index = reading.pop(read)
                if not isinstance(read.exception(), StopAsyncIteration):
                    yield index, read.result()
                    reading[asyncio.ensure_future(anext(streams[index]))] = index
    finally:
        for read in reading:
            read.cancel()
        await asyncio.gather(*reading, return_exceptions=True)
