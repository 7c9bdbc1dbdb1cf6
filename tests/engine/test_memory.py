"""Decoders of different shapes in one pool."""

import asyncio

import torch
from hypothesis import given
from hypothesis import strategies as st

from antiphon.engine.engine import Engine
from antiphon.engine.kv import Kv
from antiphon.engine.memory import Blocks, divide
from antiphon.engine.owner import Owner
from antiphon.engine.pages import PagePool
from antiphon.engine.span import Span
from antiphon.nn.decoder import Decoder
from tests.engine.rig import int8, weights_of

ACTIONS = st.tuples(
    st.sampled_from(["take", "take", "release", "publish", "find"]), st.integers(0, 2), st.integers(0, 5)
)


@given(st.lists(ACTIONS, max_size=120))
def test_no_block_serves_two_decoders_and_what_is_available_can_be_taken(steps):
    blocks, counts = Blocks(4), (1, 2, 3)
    pools = [
        PagePool(blocks, count, max_idle) for count, max_idle in zip(counts, (None, 1, None), strict=True)
    ]
    held, contents = [[], [], []], [{}, {}, {}]
    for action, who, number in steps:
        pool, mine = pools[who], held[who]
        if action == "take" and pool.available:
            page = pool.take()
            assert page not in mine
            mine.append(page)
            for other, count in enumerate(counts):  # Whatever shared its bytes is overwritten.
                lost = (
                    [page]
                    if other == who
                    else range(page // counts[who] * count, (page // counts[who] + 1) * count)
                )
                contents[other] = {at: keys for at, keys in contents[other].items() if at not in lost}
        elif action == "release" and mine:
            pool.release(mine.pop(number % len(mine)))
        elif action == "publish" and mine:
            pool.publish(mine[-1], b"", contents[who].setdefault(mine[-1], (number,)))
        elif action == "find" and (found := pool.find(b"", (number,)))[1]:
            assert contents[who][found[0]] == (number,)
            pool.hold(found[0])
            mine.append(found[0])
        busy = [{page // count for page in pages} for pages, count in zip(held, counts, strict=True)]
        assert blocks.busy == sum(map(len, busy)) == len(set().union(*busy))
    for pool, mine in zip(pools, held, strict=True):
        for page in mine:
            pool.release(page)
    assert sorted(pools[2].take() for _ in range(pools[2].available)) == list(range(12))


@given(st.lists(st.tuples(st.integers(1, 400), st.integers(1, 50)), min_size=1, max_size=3))
def test_pages_tile_their_blocks_and_each_decoder_fits_alone(asks):
    sizes, pages = [64 * size for size, _ in asks], [count for _, count in asks]
    division = divide(sizes, pages)
    for size, asked, count in zip(sizes, pages, division.pages_a_block, strict=True):
        assert division.block_bytes % (64 * count) == 0 and division.block_bytes // count >= size
        assert division.blocks * count >= asked
    is_within_budget = division.blocks * division.block_bytes <= sum(map(int.__mul__, sizes, pages))
    assert is_within_budget or any(
        (division.blocks - 1) * count < asked
        for count, asked in zip(division.pages_a_block, pages, strict=True)
    )


def test_one_decoder_preempts_another_and_both_resume_unchanged(tiny_llama):
    deep = weights_of(tiny_llama, int8())
    shallow = type(deep)(**vars(deep) | {"layers": deep.layers[:1]})

    def run(shares):
        engine = Engine(8, 64)
        schedulers = [
            engine.add_decoder(Decoder(weights, int8(), share))
            for weights, share in zip((deep, shallow), shares, strict=True)
        ]
        engine.allocate()

        async def write(scheduler, rows):
            with Kv(scheduler, Owner()) as kv:
                return [await kv.feed(Span([10 + row])) for row in range(rows)][-1].logits

        async def both():
            computing = asyncio.create_task(engine.run())
            async with asyncio.timeout(60):
                logits = await asyncio.gather(write(schedulers[0], 100), write(schedulers[1], 150))
            computing.cancel()
            return logits

        logits = asyncio.run(both())
        assert engine.blocks.busy == 0
        return logits, sum(scheduler.preemptions for scheduler in schedulers)

    (roomy, none), (tight, some) = run((50, 50)), run((8, 1))  # The second far outgrows its own share.
    assert none == 0 < some
    assert all(map(torch.equal, roomy, tight))
