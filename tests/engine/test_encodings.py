"""The queue that runs an encoder a step at a time."""

import asyncio
from typing import NamedTuple

import pytest

from antiphon.engine.encodings import Encodings
from antiphon.engine.engine import Engine
from antiphon.engine.owner import Owner
from antiphon.nn.encoder import SMALL_ROWS
from antiphon.protocol.caller import Lane

LARGE = 2 * SMALL_ROWS


class Item(NamedTuple):
    name: str
    pieces: int
    rows: int = 16
    share: float = 1.0


class Stepped:
    """The test takes the engine's place, so the order of steps depends on no clock."""

    def __init__(self, batch_rows=0):
        self.queue = Encodings(Engine(1, 1), "test", self._encode, lambda item: item.rows, batch_rows)
        self.under_way = set()

    def _encode(self, items):
        names = "".join(item.name for item in items)
        self.under_way.add(names)
        try:
            for _ in range(items[0].pieces):
                yield items[0].share
                self._ran += names
            if "!" in names:
                raise ValueError(names)
            return [item.name for item in items]
        finally:
            self.under_way.remove(names)

    def ask(self, *item, owner=None):
        return asyncio.create_task(self.queue(owner or Owner(), Item(*item)))

    async def steps(self, most=1000):
        """What each ran."""
        taken = []
        await asyncio.sleep(0)
        while len(taken) < most and self.queue.pending():
            self._ran = ""
            assert self.queue.step()
            taken.append(self._ran)
        return taken


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


def test_a_step_takes_as_many_pieces_as_fit_and_at_least_one(run):
    async def scenario(share):
        rig = Stepped()
        call = rig.ask("a", 5, 16, share)
        return [*filter(None, await rig.steps())], await call

    assert run(scenario(0.4)) == (["aa", "aa", "a"], "a")
    assert run(scenario(3.0)) == (["a"] * 5, "a")


def test_a_small_request_overtakes_large_ones_of_which_one_is_begun_at_a_time(run):
    async def scenario():
        rig = Stepped()
        calls = [rig.ask("a", 30, LARGE + 16)]
        await rig.steps(1)
        calls.append(rig.ask("b", 30, LARGE))
        assert (await rig.steps(2), rig.under_way) == (["a", "a"], {"a"})
        calls.append(rig.ask("c", 2))
        assert await rig.steps(3) == ["c", "c", "a"]
        await rig.steps()
        assert await asyncio.gather(*calls) == ["a", "b", "c"]

    run(scenario())


def test_a_live_turn_goes_first_then_a_listener_and_then_whoever_asks_for_least(run):
    async def scenario():
        rig, many, listener, live = Stepped(), Owner(), Owner(), Owner()
        live.lane = Lane.LIVE
        listener.plays(0)
        calls = [rig.ask("a", 1, owner=many), rig.ask("b", 1, owner=many), rig.ask("c", 1)]
        calls.append(rig.ask("d", 1, LARGE, owner=listener))
        calls.append(rig.ask("e", 1, 2 * LARGE, owner=live))
        assert await rig.steps() == ["e", "d", "c", "a", "b"]

    run(scenario())


def test_endless_small_requests_do_not_keep_a_large_one_out(run):
    async def scenario():
        rig = Stepped()
        large, others = rig.ask("a", 3, LARGE), []
        for _ in range(30):
            others.append(rig.ask("b", 2))
            await rig.steps(1)
            assert len(rig.under_way) <= 2
        assert large.done()

    run(scenario())


@pytest.mark.parametrize("pieces", [2, 4, 8])
def test_endless_large_requests_do_not_keep_a_larger_one_out(run, pieces):
    async def scenario():
        rig = Stepped()
        larger, others = rig.ask("a", 3, 2 * LARGE), []
        for _ in range(30):
            others.append(rig.ask("b", pieces, LARGE))
            await rig.steps(1)
            assert len(rig.under_way) <= 1
        assert larger.done()

    run(scenario())


def test_in_a_batch_only_the_item_at_fault_fails(run):
    async def scenario():
        rig = Stepped(batch_rows=48)
        calls = [rig.ask(name, 1) for name in "a!bc"]
        assert await rig.steps() == ["a!b", "a", "!", "b", "c"]
        return await asyncio.gather(*calls, return_exceptions=True)

    assert list(map(repr, run(scenario()))) == ["'a'", "ValueError('!')", "'b'", "'c'"]


def test_a_batch_is_dropped_once_all_its_callers_have_left(run):
    async def scenario():
        rig = Stepped(batch_rows=32)
        calls = [rig.ask(name, 3) for name in "abcd"]
        await rig.steps(1)
        calls[0].cancel()
        assert await rig.steps(3) == ["ab", "ab", "cd"]
        assert await calls[1] == "b"
        for call in calls[2:]:
            call.cancel()
        assert (await rig.steps(), rig.under_way) == ([], set())

    run(scenario())
