"""Random mixes of requests on too little memory: same logits as alone, all end, no page lost."""

import asyncio

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from antiphon.engine.memory import Blocks
from antiphon.engine.pages import PagePool
from antiphon.engine.scope import Scope
from antiphon.engine.span import Embeds, Mask, Span
from tests.engine.rig import Rig, logits_alone

# Few distinct pieces, so that prompts often share a prefix and part mid-page.
PIECES = st.tuples(
    st.sampled_from(["text", "text", "media", "block"]), st.integers(3, 4), st.sampled_from([1, 5, 16, 19])
)
ACTIONS = st.lists(st.sampled_from(["decode", "decode", "fork", "undo"]), max_size=8)
REQUESTS = st.tuples(
    st.lists(PIECES, min_size=1, max_size=4), ACTIONS, st.integers(0, 60), st.none() | st.integers(0, 120)
)


def make_span(kind, token, length):
    async def compute():
        await asyncio.sleep(0)
        return torch.randn(length, 54, generator=torch.Generator().manual_seed(token))

    if kind == "media":
        return Span([0] * length, Embeds(compute=compute, digest=bytes([token, length])))
    return Span(
        [token + index for index in range(length)], mask=Mask.FULL if kind == "block" else Mask.CAUSAL
    )


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


@settings(max_examples=150)
@given(
    st.lists(REQUESTS, min_size=1, max_size=8),
    st.integers(7, 14),
    st.integers(1, 6),
    st.sampled_from([1, 7, 40]),
)
def test_neighbours_chunks_cache_and_preemption_change_nothing(
    tiny_llama, requests, pages, slots, chunk_rows
):
    rig, seen = Rig(tiny_llama, pages, slots, chunk_rows), []

    async def follow(kv, pieces, actions):
        with kv:
            for index, action in enumerate(actions):
                if action == "fork":
                    await asyncio.gather(
                        follow(kv.fork(), pieces, actions[index + 1 :][:2]), follow(kv, pieces, ["decode"])
                    )
                    return
                if action == "undo" and len(pieces) > 1:
                    await kv.cut(len(kv) - pieces[-1][2])
                    pieces = pieces[:-1]
                pieces = [*pieces, ("text", 30 + len(actions) + index, 1)]
                seen.append((pieces, (await kv.feed(make_span(*pieces[-1]))).logits[0]))

    async def request(pieces, actions, delay):
        await turns(delay)
        async with Scope() as scope:
            kv = rig.kv(scope)
            seen.append((pieces, (await kv.feed(*(make_span(*piece) for piece in pieces))).logits[0]))
            await follow(kv, pieces, actions)

    async def hang_up(task, after):
        await turns(after)
        task.cancel()

    async def everyone():
        tasks = [asyncio.create_task(request(*each[:3])) for each in requests]
        await asyncio.gather(
            *(hang_up(task, each[3]) for task, each in zip(tasks, requests, strict=True) if each[3])
        )
        await asyncio.wait(tasks)
        return [task.exception() for task in tasks if not task.cancelled()]

    assert not any(rig.run(everyone()))
    rig.assert_idle()
    assert all(len(batch) <= slots for batch in rig.batches)
    expected = logits_alone(tiny_llama, *([make_span(*piece) for piece in pieces] for pieces, _ in seen))
    for (pieces, logits), alone in zip(seen, expected, strict=True):
        assert torch.equal(logits, alone), pieces


@given(
    st.lists(
        st.tuples(st.sampled_from(["take", "release", "publish", "find"]), st.integers(0, 5)), max_size=60
    )
)
def test_the_pool_never_hands_out_a_held_page_or_finds_a_reused_one(steps):
    pool, held, contents = PagePool(Blocks(4)), [], {}
    for action, number in steps:
        keys = (number // 2, number)
        if action == "take" and pool.available:
            page = pool.take()
            assert page not in held
            held.append(page)
            contents.pop(page, None)
        elif action == "release" and held:
            pool.release(held.pop(number % len(held)))
        elif action == "publish" and held:
            pool.publish(held[-1], b"", contents.setdefault(held[-1], keys))
        elif action == "find":
            page, agreed = pool.find(b"", keys)
            if agreed:
                assert contents[page][:agreed] == keys[:agreed]
                pool.hold(page)
                held.append(page)
        assert pool.available == 4 - len(set(held))
