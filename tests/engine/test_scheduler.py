import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from antiphon.engine import batcher, pace, scheduler
from antiphon.engine.memory import Blocks
from antiphon.engine.owner import Owner
from antiphon.engine.pages import PagePool
from antiphon.engine.span import Embeds, Mask, Span
from antiphon.kernels.paged import Run
from antiphon.protocol.errors import InvalidRequest, LimitExceeded, Unavailable
from tests.engine.rig import Rig, logits_alone


def text(start, length):
    return Span([3 + (start + index) % 250 for index in range(length)])


async def generate(rig, prompt, steps, owner=None):
    with rig.kv(owner) as kv:
        output = await kv.feed(*prompt)
        for step in range(steps):
            output = await kv.feed(text(step, 1))
        return kv.cached_rows, output.logits[0]


@pytest.fixture
def clock(monkeypatch):
    """The engine's time, which passes a little at each look, and otherwise only when a test says so."""
    clock = SimpleNamespace(now=time.monotonic())

    def monotonic():
        clock.now += 1e-5
        return clock.now

    for module in ("engine", "owner", "probes", "right_of_way"):
        monkeypatch.setattr(f"antiphon.engine.{module}.time", SimpleNamespace(monotonic=monotonic))
    return clock


async def together(*work):
    return await asyncio.gather(*work, return_exceptions=True)


def test_a_long_prompt_is_chunked_and_decoding_goes_on_beside_it(tiny_llama):
    rig = Rig(tiny_llama, chunk_rows=32)
    rig.run(together(generate(rig, [text(0, 2)], 9), generate(rig, [text(50, 72)], 1)))
    assert rig.batches[:6] == [[2, 14], [1, 15], [1, 15], [1, 14], [1, 14], [1, 1]]


def test_a_chunk_has_fewer_rows_the_more_keys_they_read(tiny_llama, monkeypatch):
    monkeypatch.setattr(scheduler, "_EVEN_KEYS", 256)
    rig = Rig(tiny_llama, chunk_rows=64)
    rig.run(generate(rig, [text(0, 500)], 0))
    assert rig.batches[0] == [32] and rig.batches[-2] == [11]


def test_a_short_prompt_does_not_wait_for_all_of_a_long_one(tiny_llama):
    rig = Rig(tiny_llama, chunk_rows=64)
    rig.run(together(generate(rig, [text(0, 400)], 0), generate(rig, [text(50, 10)], 0)))
    assert rig.batches[0] == [16, 10]


def test_the_prefix_cache_is_exact_to_the_token_and_keeps_salts_apart(tiny_llama):
    rig = Rig(tiny_llama)

    async def scenario():
        prompts = [[text(0, 40)], [text(0, 21), text(99, 5)], [text(0, 40)]]
        hits = [(await generate(rig, prompt, 0))[0] for prompt in prompts]
        return [*hits, (await generate(rig, [text(0, 40)], 0, Owner("another")))[0]]

    assert rig.run(scenario()) == [0, 21, 39, 0]


def test_media_are_encoded_once_and_told_apart_by_content_and_salt(tiny_llama):
    rig, encoded = Rig(tiny_llama), []

    def picture(name):
        async def compute():
            encoded.append(name)
            return torch.ones(20, 54) * len(name)

        return Span([0] * 20, Embeds(compute=compute, digest=name.encode()))

    async def scenario():
        for name, question in [("cat", 1), ("cat", 2), ("rocket", 1)]:
            await generate(rig, [text(0, 3), picture(name), text(question, 4)], 0)
        await generate(rig, [text(0, 3), picture("cat"), text(1, 4)], 0, Owner("another tenant"))

    rig.run(scenario())
    assert encoded == ["cat", "rocket", "cat"]


def test_the_youngest_is_preempted_and_resumes_unchanged(tiny_llama):
    rig = Rig(tiny_llama, pages=8)
    results = rig.run(together(*(generate(rig, [text(start, 20)], 60) for start in (0, 50, 100))))
    assert rig.scheduler.preemptions >= 2
    expected = logits_alone(tiny_llama, *([text(start, 20), text(0, 60)] for start in (0, 50, 100)))
    assert all(torch.equal(logits, alone) for (_, logits), alone in zip(results, expected, strict=True))
    rig.assert_idle()


def test_a_later_stage_is_as_senior_as_its_request(tiny_llama):
    rig, early = Rig(tiny_llama, pages=8), Owner()
    rig.run(together(generate(rig, [text(0, 100)], 5), generate(rig, [text(50, 70)], 0, early)))
    assert rig.batches[:2] == [[64], [6]]


def test_a_stalled_sequence_gives_way_even_to_a_younger_one(tiny_llama):
    rig = Rig(tiny_llama, pages=8)

    async def scenario():
        with rig.kv() as stalled:
            await stalled.feed(text(0, 100))
            await generate(rig, [text(50, 100)], 0)
            return (await stalled.feed(text(100, 1))).logits[0]

    assert torch.equal(rig.run(scenario()), logits_alone(tiny_llama, [text(0, 101)])[0])


def test_memory_that_cannot_be_freed_is_an_error_and_not_a_wait(tiny_llama):
    rig = Rig(tiny_llama, pages=8)

    async def scenario():
        with rig.kv() as edited:
            await edited.feed(text(0, 100))
            await edited.shift(0, 1)
            with pytest.raises(Unavailable):
                await generate(rig, [text(50, 100)], 0)

    rig.run(scenario())
    rig.assert_idle()


def test_bad_requests_fail_alone(tiny_llama):
    rig = Rig(tiny_llama, pages=8)

    async def broken():
        raise OSError("the encoder broke")

    prompts = [
        Span([9999]),
        text(0, 200),
        Span.of(torch.ones(2, 7)),
        Span([0], Embeds(compute=broken)),
        text(0, 5),
    ]
    *failures, (_, logits) = rig.run(together(*(generate(rig, [prompt], 0) for prompt in prompts)))
    assert list(map(type, failures)) == [InvalidRequest, LimitExceeded, ValueError, ExceptionGroup]
    assert torch.equal(logits, logits_alone(tiny_llama, [text(0, 5)])[0])
    rig.assert_idle()


def test_a_step_that_fails_is_tried_again_for_each_request_alone(tiny_llama):
    rig = Rig(tiny_llama)
    forward = rig.decoder.forward

    def fussy(x, *layout):
        if len(x) > 12:
            raise MemoryError
        return forward(x, *layout)

    rig.decoder.forward = fussy
    prompts = [text(0, 7), text(20, 13), text(40, 8)]
    first, failure, last = rig.run(together(*(generate(rig, [prompt], 0) for prompt in prompts)))
    assert isinstance(failure, MemoryError)
    assert all(map(torch.equal, (first[1], last[1]), logits_alone(tiny_llama, prompts[:1], prompts[2:])))
    rig.assert_idle()


def test_probes_leave_the_cache_as_it_was_and_take_turns_with_text(tiny_llama, clock):
    rig = Rig(tiny_llama)
    block, forward = Span.of(torch.ones(40, rig.decoder.width), mask=Mask.FULL), rig.decoder.forward

    def slow(x, *layout):
        clock.now += 0.05 if len(x) >= 40 else 0.005
        return forward(x, *layout)

    async def probe():
        with rig.kv() as kv:
            await kv.feed(text(0, 5), outputs=0)
            return [await kv.probe(block) for _ in range(3)], (await kv.feed(block, outputs=40)).hidden

    async def write():
        with rig.kv() as kv:
            while sum(40 in batch for batch in rig.batches) < 3:
                await kv.feed(text(9, 1))
                await kv.cut(0)

    rig.decoder.forward = slow
    (probed, fed), _ = rig.run(together(probe(), write()))
    assert all(torch.equal(each, fed) for each in probed)
    turns = [index for index, batch in enumerate(rig.batches) if 40 in batch][:3]
    assert [rig.batches[index] for index in turns] == [[40]] * 3
    assert turns[0] + 1 < turns[1] < turns[2] - 1
    rig.assert_idle()


def test_calls_are_batched_by_urgency_and_one_failure_spares_the_rest(tiny_llama, clock):
    rig, batches = Rig(tiny_llama), []

    def invert(numbers):
        batches.append(numbers)
        return [1 / number for number in numbers]

    network = rig.engine.add_network(invert, max_batch=2)
    buffered, reader, waiting = Owner(), Owner(), Owner()
    buffered.plays(10)
    waiting.plays(0)
    results = rig.run(together(network(buffered, 4), network(reader, 0), network(waiting, 2)))
    assert batches == [[2, 0], [2], [0], [4]]
    assert (results[0], type(results[1]), results[2]) == (0.25, ZeroDivisionError, 0.5)


def test_listeners_who_are_short_go_before_newcomers_and_the_eldest_first(tiny_llama, clock):
    rig, order = Rig(tiny_llama), []
    network = rig.engine.add_network(lambda names: order.extend(names) or names)
    in_hand = {"ample": 30, "low": 5.9, "lower": 4.5, "eldest short": 2, "youngest short": 0.1, "newcomer": 0}
    owners = {name: Owner() for name in in_hand}
    for name, owner in owners.items():
        owner.plays(in_hand[name])
    assert owners["youngest short"].deadline() < owners["newcomer"].deadline() < Owner().deadline()
    rig.run(together(*(network(owners[name], name) for name in reversed(owners))))
    assert order == ["eldest short", "youngest short", "lower", "low", "newcomer", "ample"]


def test_a_step_is_overdue_only_past_what_earlier_steps_allow(tiny_llama, monkeypatch):
    clock, rig, verdicts = SimpleNamespace(now=0.0, reads=0), Rig(tiny_llama), []
    monkeypatch.setattr(pace.time, "clock_gettime", lambda _: clock.now)
    monkeypatch.setattr(pace.resource, "getrusage", lambda _: SimpleNamespace(ru_majflt=clock.reads))
    forward = rig.decoder.forward

    def step(rows, seconds, reads=0):
        def slowly(*arguments):
            clock.now, clock.reads = clock.now + seconds, clock.reads + reads
            verdicts.append(rig.scheduler.pace.is_overdue())
            return forward(*arguments)

        rig.decoder.forward = slowly
        return generate(rig, [text(len(verdicts), rows)], 0)

    async def steps():
        await step(2, 1)  # Nothing is known yet.
        await step(8, 100)  # Sixteen times the pairs
        await step(4, 60, reads=1)  # Its weights were on the disk.
        await step(2, 11)

    rig.run(steps())
    assert verdicts == [False, False, False, True] and not rig.scheduler.pace.is_overdue()


def test_neither_a_coarse_clock_nor_another_threads_work_makes_a_step_overdue(monkeypatch):
    monkeypatch.setattr(pace.resource, "getrusage", lambda _: SimpleNamespace(ru_majflt=0))
    paced, runs = pace.Pace(is_on_cpu=True), [Run([0], 0, 1)]

    def work(seconds):
        until = time.thread_time() + seconds
        while time.thread_time() < until:
            pass

    with paced.step(runs):
        pass
    with paced.step(runs), ThreadPoolExecutor(1) as other:
        work(0.02)
        other.submit(work, 0.12).result()
        assert not other.submit(paced.is_overdue).result()
        work(0.12)
        assert other.submit(paced.is_overdue).result()


def test_a_listener_who_is_always_short_cannot_keep_a_newcomer_out(tiny_llama, monkeypatch):
    rig, order, listener, clock = Rig(tiny_llama), [], Owner(), time.monotonic
    monkeypatch.setattr(batcher, "time", SimpleNamespace(monotonic=lambda: clock() + 25 * len(order)))
    network = rig.engine.add_network(lambda names: order.extend(names) or names)
    listener.plays(0.1)

    async def converse():
        for _ in range(6):
            await network(listener, "listener")

    rig.run(together(*(network(Owner(), "newcomer") for _ in range(3)), converse()))
    assert [at for at, name in enumerate(order) if name == "newcomer"] == [3, 5, 7]


def test_a_backlog_of_calls_does_not_stop_decoding(tiny_llama, clock):
    rig, steps_before = Rig(tiny_llama), []

    def encode(tiles):
        steps_before.append(len(rig.batches))
        clock.now += 0.02
        return tiles

    network, owner = rig.engine.add_network(encode), Owner()
    rig.run(together(generate(rig, [text(0, 2)], 400), *(network(owner, tile) for tile in range(5))))
    assert steps_before[0] < steps_before[-1]


def test_many_choices_do_not_keep_a_newcomer_out(tiny_llama):
    rig, owner = Rig(tiny_llama, max_sequences=4), Owner()

    async def newcomer():
        await generate(rig, [text(9, 2)], 0)
        return len(rig.batches)

    *_, steps = rig.run(together(*(generate(rig, [text(0, 1)], 50, owner) for _ in range(4)), newcomer()))
    assert steps == 1


def test_old_prefixes_give_way_before_untouched_memory_is_used():
    pool, touched = PagePool(Blocks(1000), max_idle=5), set()
    for number in range(100):
        touched.add(page := pool.take())
        pool.publish(page, b"", (number,))
        pool.release(page)
    assert len(touched) == 6
