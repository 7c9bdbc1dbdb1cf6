"""Whoever comes late to a busy engine, counted in steps and rows."""

import asyncio
from contextlib import aclosing
from types import SimpleNamespace

import pytest
import torch

from antiphon.engine import owner as owners
from antiphon.engine import right_of_way
from antiphon.engine.owner import Owner, Urgency
from antiphon.executor.messages import Submit
from antiphon.protocol.caller import LANE, Lane
from antiphon.protocol.events import Started
from antiphon.protocol.requests import CompletionRequest
from antiphon.protocol.sampling import SamplingParams
from antiphon.server.admission import Admission, Ticket
from antiphon.server.routes.batches import _each
from tests.engine.rig import Rig, logits_alone, without_threads
from tests.engine.test_scheduler import generate, text
from tests.models.served import Served

STEP_SECONDS = 0.125


@pytest.fixture
def rig_of(tiny_llama, monkeypatch):
    """Time passes only in steps."""

    def make(**sizes):
        rig = Rig(tiny_llama, **{"pages": 400, "chunk_rows": 64} | sizes)
        clock = SimpleNamespace(monotonic=lambda: STEP_SECONDS * len(rig.batches))
        monkeypatch.setattr(right_of_way, "time", clock)
        monkeypatch.setattr(owners, "time", clock)
        rig.engine.right_of_way = right_of_way.RightOfWay()
        rig.engine.right_of_way.note_step = lambda *_: None  # So nobody is waited for.
        return rig

    return make


def arriving(lane=Lane.USUAL, salt=""):
    """As a host makes it."""
    owner = Owner(str(salt))
    owner.lane, owner.is_small = lane, lane is not Lane.BULK
    return owner


async def answer(rig, owner, prompt, steps):
    with rig.kv(owner) as kv:
        output = await kv.feed(text(0, prompt))
        owner.is_starting = False
        for step in range(steps):
            output = await kv.feed(text(step, 1))
        return output.logits[0]


async def until_step(rig, count):
    while len(rig.batches) < count:
        await asyncio.sleep(0)


def beside(rig, load, latecomer, after=12):
    """The steps that ran while the latecomer was there, and what the load came to."""

    async def scenario():
        work = asyncio.gather(*load)
        await until_step(rig, after)
        began = len(rig.batches)
        await latecomer()
        steps = rig.batches[began:]
        assert not work.done()
        return steps, await work

    return rig.run(scenario())


@pytest.mark.parametrize("lane", [Lane.USUAL, Lane.BULK])
@pytest.mark.parametrize(("prompt", "steps"), [(150, 2), (4, 146)])
@pytest.mark.parametrize("pages", [400, 32])
def test_a_live_turn_has_the_steps_to_itself_and_long_work_is_unchanged(
    tiny_llama, rig_of, lane, prompt, steps, pages
):
    rig = rig_of(pages=pages)

    async def turn():
        live = arriving(Lane.LIVE)
        live.plays(0)
        await answer(rig, live, 30, 6)

    load = [answer(rig, arriving(lane, index), prompt, steps) for index in range(16)]
    taken, results = beside(rig, load, turn, after=12 if prompt > 4 else 70)
    assert [step[0] for step in taken] == [30, *[1] * 6] and all(sum(step[1:]) <= 2 for step in taken)
    [alone] = logits_alone(tiny_llama, [text(0, prompt), text(0, steps)])
    assert all(torch.equal(each, alone) for each in results)
    rig.assert_idle()


@pytest.mark.parametrize("lane", [Lane.USUAL, Lane.BULK])
@pytest.mark.parametrize(("prompt", "steps"), [(150, 2), (4, 146)])
def test_a_small_request_starts_in_the_next_step_and_keeps_its_slot(rig_of, lane, prompt, steps):
    rig = rig_of()
    load = [answer(rig, arriving(lane, index), prompt, steps) for index in range(16)]
    taken, _ = beside(rig, load, lambda: answer(rig, arriving(), 20, 10))
    assert taken[0][0] == 20 and sum(taken[0][1:]) <= 2 and len(taken) == 11


def test_a_burst_of_short_prompts_does_not_keep_a_small_request_out(rig_of):
    rig = rig_of()
    load = [answer(rig, arriving(salt=index), 15, 2) for index in range(32)]
    taken, _ = beside(rig, load, lambda: answer(rig, arriving(), 20, 0), after=2)
    assert len(taken) == 1 and sum(taken[0]) < 20 + 15  # With little of the burst's in its step


def test_conversations_with_long_prompts_do_not_keep_a_small_request_out(rig_of):
    rig = rig_of()
    load = [answer(rig, arriving(Lane.LIVE, index), 400, 0) for index in range(8)]
    taken, _ = beside(rig, load, lambda: answer(rig, arriving(), 20, 0), after=30)
    assert len(taken) <= 3


def test_a_long_conversation_is_small_when_the_cache_has_its_history(rig_of):
    rig = rig_of()
    load = [answer(rig, arriving(), 200, 0), *(answer(rig, arriving(salt=n), 300, 0) for n in range(8))]
    taken, _ = beside(rig, load, lambda: answer(rig, arriving(), 210, 0), after=20)
    assert taken == [[10]]


def test_other_networks_are_not_made_to_take_turns_with_long_work(rig_of):
    rig, live = rig_of(), arriving(Lane.LIVE)
    order = []
    network = rig.engine.add_network(lambda names: order.extend(names) or names)

    async def turn():
        backlog = asyncio.gather(*(network(arriving(Lane.BULK), "bulk") for _ in range(5)))
        for _ in range(10):
            await network(live, "live")
        backlog.cancel()

    taken, _ = beside(rig, [answer(rig, arriving(salt=n), 300, 0) for n in range(4)], turn)
    assert not taken and order[:10] == ["live"] * 10


@pytest.mark.parametrize(("prompt", "steps"), [(400, 0), (2, 40)])
def test_long_work_ends_under_a_flood_of_urgent_work(rig_of, prompt, steps):
    rig = rig_of(pages=40, max_sequences=4)

    async def flood(lane, index):
        for count in range(10**6):
            await generate(rig, [text(0, 20)], 3, arriving(lane, (index, count)))

    async def scenario():
        floods = [asyncio.create_task(flood(lane, n)) for n, lane in enumerate([Lane.LIVE, Lane.USUAL] * 6)]
        await answer(rig, arriving(Lane.BULK), prompt, steps)
        for task in floods:
            task.cancel()

    rig.run(scenario())
    credit_and_handicap = (2 * 3 + 30) / STEP_SECONDS
    assert len(rig.batches) < credit_and_handicap + 4 * (prompt / 16 + steps + 12)


def test_small_requests_in_a_flood_cost_few_more_steps_than_in_order(rig_of):
    def steps(lane):
        rig = rig_of()

        async def scenario():
            await asyncio.gather(*(answer(rig, arriving(lane, n), 10, 60) for n in range(32)))

        rig.run(scenario())
        return len(rig.batches)

    assert steps(Lane.USUAL) < 1.1 * steps(Lane.BULK)


def test_a_long_step_is_not_begun_while_an_urgent_request_is_on_a_thread(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(right_of_way, "time", clock)
    way, small = right_of_way.RightOfWay(), arriving()
    way.note_step(Urgency.NONE, 0.1)
    way.expect([small])
    assert (way.pause(Urgency.NOW), way.pause(Urgency.SOON)) == (0, 0.05)
    small.is_starting = False
    assert way.pause(Urgency.SOON) == 0


def test_a_host_puts_a_small_request_ahead_of_a_batch(tiny_llama, monkeypatch):
    without_threads(monkeypatch)

    def request(salt, tokens):
        sampling = SamplingParams(max_tokens=tokens, ignore_eos=True)
        return CompletionRequest(prompt=tuple(range(3, 13)), sampling=sampling, cache_salt=salt)

    async def scenario(served):
        async def item(index):
            return await served._reply(request(str(index), 30), None)

        worker = SimpleNamespace(config=SimpleNamespace(sequences_at_once=4))
        batch = asyncio.create_task(_each(SimpleNamespace(service=SimpleNamespace(worker=worker)), item, 8))
        [scheduler] = served.engine.schedulers
        while len(scheduler.sequences) < 4:
            await asyncio.sleep(0)
        first = set(scheduler.sequences)
        assert {sequence.owner.lane for sequence in first} == {Lane.BULK}
        await served._reply(request("small", 3), None)
        assert first <= scheduler.sequences
        await batch

    with Served(tiny_llama, max_num_seqs=4) as served:
        served._runner.run(scenario(served))


@pytest.mark.parametrize(("ticket", "lane"), [(None, Lane.LIVE), (Ticket(), Lane.USUAL)])
def test_an_answer_in_an_open_conversation_is_submitted_as_live(ticket, lane):
    async def run():
        yield Submit.of(0, CompletionRequest(prompt="Hello"))

    async def scenario():
        async with aclosing(Admission().watch(run(), ticket)) as events:
            return [(submission.lane, LANE.get()) async for submission in events]

    assert asyncio.run(scenario()) == [(lane, Lane.USUAL)]


def test_prompts_that_wait_their_turn_do_not_keep_newcomers_out():
    async def run():
        yield Started((1, 2, 3))

    async def scenario(ticket):
        assert [event async for event in Admission().watch(run(), ticket)]

    asyncio.run(scenario(ticket := Ticket()))
    assert ticket.is_starting(ticket.began) and not ticket.is_starting(ticket.began + 2)


def test_a_conversation_with_no_slot_goes_on_when_those_running_wait_for_its_memory(rig_of):
    rig = rig_of(pages=8, max_sequences=2)
    idle, *seniors, live = (Owner(str(index)) for index in range(4))
    live.lane, live.is_starting, live.arrival = Lane.LIVE, False, 1.0

    async def scenario():
        with rig.kv(idle), rig.kv(live) as kv:  # Only the eldest could take those pages, and it asks nothing.
            await kv.feed(text(0, 80))
            waiting = asyncio.gather(*(generate(rig, [text(9, 80)], 0, each) for each in seniors))
            await asyncio.sleep(0)
            await kv.feed(text(0, 1))
        await waiting

    rig.run(scenario())
    rig.assert_idle()
