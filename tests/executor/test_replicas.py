"""Where stages are placed, which replica gets a request, and what the loss of one costs."""

import asyncio
import queue
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from antiphon.executor.affinity import Affinity, marks_of
from antiphon.executor.client import SOURCE, WorkerClient
from antiphon.executor.messages import Emitted
from antiphon.executor.placement import placed, placements
from antiphon.loader import hardware
from antiphon.protocol.config import EngineConfig, Pins, Placement, Precision
from antiphon.protocol.drawing import Drawing
from antiphon.protocol.errors import LoadError, Unavailable
from antiphon.protocol.events import AudioDelta, Finished, Started
from antiphon.protocol.info import ModelInfo
from antiphon.protocol.parts import Message, Picture
from antiphon.protocol.requests import ChatRequest, SpeechRequest
from tests.executor.test_supervision import folder, workers  # noqa: F401
from tests.server.served import restarts, wait_until


@pytest.mark.parametrize(
    ("gpus", "flags", "expected"),
    [
        (0, {}, ["012>@"]),
        (0, {"num_replicas": {0: 2}}, ["012>@0/2", "012>@1/2"]),
        (2, {"devices": {0: (0,), 1: (1,), 2: (1,)}}, ["0>1@0", "12>@1"]),
        (1, {"devices": {0: (0,), 1: (1,), 2: (1,)}}, ["012>@0"]),
        (1, {"devices": {0: (0, 1), 1: (2,)}, "tensor_parallel_size": 2}, ["012>@0"]),
        (1, {"num_replicas": {0: 2}}, ["012>@0/2", "012>@0/2"]),
        (2, {"devices": {0: (0,), 1: (1,), 2: (0,)}}, ["02>1@0", "1>2@1"]),
        (2, {"devices": {0: (0,), 1: (0, 1)}, "num_replicas": {1: 2}}, ["012>1@0", "12>@1"]),
        (4, {"tensor_parallel_size": 2, "num_replicas": {0: 2}}, ["012>@01", "012>@23"]),
        (4, {"tensor_parallel_size": 2, "device": "cuda:2"}, ["012>@23"]),
        (
            3,
            {"devices": {0: (0, 1), 1: (2,)}, "num_replicas": {1: 3}, "tensor_parallel_size": 2},
            ["0>1@01", *["12>@2/3"] * 3],
        ),
    ],
)
def test_placement(gpus, flags, expected, monkeypatch):
    """Each worker is written as stages > those that it calls elsewhere @ devices / sharers."""
    monkeypatch.setattr("antiphon.executor.placement.gpu_count", lambda: gpus)
    written = [
        "{}>{}@{}".format(
            *(
                "".join(map(str, each))
                for each in (filter(placement.holds, range(3)), placement.routed, placement.devices)
            )
        )
        + (f"/{placement.sharers}" if placement.sharers > 1 else "")
        for placement in placements(EngineConfig(**flags))
    ]
    assert written == expected


def test_each_worker_gets_its_own_stages_limits():
    shares = {stage: {"gpu_memory_utilization": share} for stage, share in enumerate([0.9, 0.5, 0.25])}
    config = EngineConfig(device="cpu", devices={1: (2,)}, tensor_parallel_size=2, stage_shares=shares)
    own = placed(replace(config, talker_max_num_seqs=5, gpu_memory_utilization=1.0))
    limits = [(each.gpu_memory_utilization, each.max_num_seqs, each.tensor_parallel_size) for each in own]
    assert limits == [(0.9, 32, 2), (0.75, 5, 1)]
    only_the_talkers = replace(config, devices={2: (2,)}, stage_shares={1: shares[1]})
    assert [each.gpu_memory_utilization for each in placed(only_the_talkers)] == [None, None]
    for devices in (0,), (0, 0), (0, 1, 2):
        with pytest.raises(LoadError, match="2 a replica"):
            replace(config, devices={0: devices})


def test_a_worker_makes_its_own_gpu_the_current_one(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.set_device", (chosen := []).append)
    for config in (
        EngineConfig(device="cuda", placement=Placement(devices=(1,))),
        EngineConfig(device="cuda:1"),
    ):
        assert hardware.on_own_device(config).device == "cuda:1"
    assert list(map(str, chosen)) == ["cuda:1"] * 2


def marks(*turns, conversation=None):
    roles = ["user", "assistant"] * len(turns)
    messages = tuple(Message(role, (turn,)) for role, turn in zip(roles, turns, strict=False))
    return marks_of(ChatRequest(messages=messages), conversation)


def test_a_request_goes_to_the_least_busy_unless_another_holds_its_beginning():
    choose, document = Affinity().choose, "A long document. " * 400
    picture = Picture(np.random.default_rng(0).integers(0, 255, (99, 99, 3), np.uint8))
    assert choose({"a": 1, "b": 0}, marks(document + "Who?")) == "b"
    assert choose({"a": 0, "b": 2}, marks(document + "When?")) == "b"
    assert choose({"a": 0, "b": 5}, marks(document + "Why?")) == "a"
    assert choose({"a": 1, "b": 0}, marks(picture)) == choose({"a": 0, "b": 0}, marks(picture)) == "b"
    assert choose({"a": 1, "b": 0}, marks("Hi")) == "b" and choose({"a": 0, "b": 1}, marks("Hi")) == "a"


def test_a_conversation_stays_on_its_replica_while_that_lives_and_is_not_swamped():
    choose, turns = Affinity().choose, ["Hello", "Hello!", "Who are you?", "A model.", "Which?"]
    assert choose({"a": 1, "b": 0}, marks(*turns[:1])) == "b"
    assert choose({"a": 0, "b": 8}, marks(*turns[:3])) == "b"
    assert choose({"a": 0, "b": 9}, marks(*turns)) == "a"
    assert choose({"a": 1, "b": 0}, marks("One", conversation="call")) == "b"
    assert choose({"a": 0, "b": 8}, marks("Its history was cut", conversation="call")) == "b"
    assert choose({"a": 0, "new b": 1}, marks("Three", conversation="call")) == "a"


def test_a_lost_replicas_unanswered_requests_go_elsewhere_and_it_is_replaced(folder):  # noqa: F811
    gate, sources = folder / "gate", set()

    async def ask(client, text, begun):
        kinds = []
        async for event in client.run(SpeechRequest(text=text, voice="puppet")):
            kinds.append(type(event))
            sources.add(SOURCE.get())
            if kinds[-1] is (AudioDelta if text.startswith("await") else Started):
                begun.release()
        return kinds

    async def scenario(client):
        begun, texts = asyncio.Semaphore(0), [f"await {gate}"] * 2 + [f"ponder {gate}"] * 4
        asking = asyncio.gather(*(ask(client, text, begun) for text in texts), return_exceptions=True)
        for _ in texts:
            await begun.acquire()
        assert [report.load.requests for report in await client.loads()] == [3, 3]
        workers()[0].kill()
        while not restarts(client):
            client.check()
            await asyncio.sleep(0.01)
        gate.touch()
        return await asking

    with closing(WorkerClient(EngineConfig(str(folder), device="cpu", num_replicas={0: 2}))) as client:
        client.ready.result(60)
        results = asyncio.run(asyncio.wait_for(scenario(client), 60))
        assert sum(isinstance(each, Unavailable) for each in results[:2]) == 1
        assert results.count([Started, AudioDelta, Finished]) == 5
        wait_until(lambda: all(report.is_up for report in asyncio.run(client.loads())))
        assert len(workers()) == 2 and sources == {*client.placements}


@pytest.fixture
def launched(monkeypatch):
    """Each worker's placement, and a way to speak for it, as it is started."""
    launched = queue.SimpleQueue()

    def launch(config, deliver):
        launched.put((config.placement, deliver))
        deliver([Pins()])
        return Mock(effort=lambda: (0.0, True), stop=lambda: -9)

    monkeypatch.setattr("antiphon.executor.client.WorkerProcess", launch)
    return launched


INFO = ModelInfo("model", 512, False, None, ("voice",))


def test_workers_that_share_a_device_load_in_turn(launched):
    """Each sizes its cache by what is free, so together they would take more than there is."""
    config = EngineConfig(device="cpu", devices={0: (0, 1), 1: (2, 1)}, num_replicas={1: 2})
    with closing(WorkerClient(replace(config, tensor_parallel_size=2))):
        first = {placement.devices: say for placement, say in (launched.get(timeout=60) for _ in range(2))}
        assert first.keys() == {(0, 1), (2,)} and launched.empty()
        first[0, 1]([INFO])
        assert launched.get(timeout=60)[0].devices == (1,)


def test_replicas_and_restarts_keep_to_what_the_first_worker_chose(monkeypatch):
    launched = queue.SimpleQueue()

    def launch(config, deliver):
        launched.put((config.pins, deliver))
        return Mock(effort=lambda: (0.0, True), stop=lambda: -9)

    monkeypatch.setattr("antiphon.executor.client.WorkerProcess", launch)
    thinker = Pins({"some/model": "abc"}, "cpu", Precision("int4"))
    talker = replace(thinker, precision=Precision("int8"))
    with closing(
        WorkerClient(EngineConfig(device="cpu", devices={1: (1, 2)}, num_replicas={1: 2}))
    ) as client:
        says = []
        for given, chosen in (Pins(), thinker), (replace(thinker, precision=None), talker), (talker, talker):
            pins, say = launched.get(timeout=60)
            assert pins == given
            say([chosen])
            say([INFO])
            says.append(say)
        client.ready.result(60)
        says[0](None)
        assert launched.get(timeout=60)[0] == thinker


def test_what_needs_an_absent_stage_is_refused_before_it_begins(launched, caplog):
    async def first_event(**fields):
        event = asyncio.ensure_future(anext(client.run(ChatRequest(messages=(), **fields))))
        await asyncio.sleep(0)
        say[0]([Emitted(each.id, Started()) for each in client._replicas[0].line.legs])
        return await event

    with closing(WorkerClient(EngineConfig(device="cpu", devices={1: (1,)}))) as client:
        say = {placement.stages[0]: say for placement, say in (launched.get(timeout=60) for _ in range(2))}
        for each in say.values():
            each([INFO])
        client.ready.result(60)
        say[1](None)
        wait_until(lambda: not client._replicas[1].line)
        assert asyncio.run(first_event()) == Started()
        for fields in {"voice": "voice"}, {"drawing": Drawing()}:
            with pytest.raises(Unavailable, match="being restarted"):
                asyncio.run(first_event(**fields))
    assert "stage 1, replica 0" in caplog.text


def test_a_worker_that_is_left_with_every_stage_keeps_the_servers_own_limits(monkeypatch):
    monkeypatch.setattr("antiphon.executor.placement.gpu_count", lambda: 1)
    shares = {0: {"gpu_memory_utilization": 0.5}}
    config = EngineConfig(devices={0: (0,), 1: (1,)}, stage_shares=shares, kv_cache_memory_bytes=2**30)
    [alone] = placed(config)
    assert (alone.gpu_memory_utilization, alone.kv_cache_memory_bytes) == (None, 2**30)
