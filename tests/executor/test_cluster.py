"""Workers on a real Ray cluster of two nodes: first their links, and then whole models."""

# ruff: noqa: F811

import asyncio
import queue
import re
import signal
import sys
from contextlib import aclosing, closing

import numpy as np
import psutil
import pytest

from antiphon.executor.client import SOURCE, WorkerClient
from antiphon.executor.on_ray import connection
from antiphon.executor.on_ray.cluster import Cluster
from antiphon.protocol.config import EngineConfig, Placement
from antiphon.protocol.errors import Unavailable
from antiphon.protocol.events import AudioDelta, Finished, Started, TextDelta
from antiphon.protocol.requests import SpeechRequest
from benchmarks.gpu import goldens
from benchmarks.inputs import minicpm_cases
from tests import puppet
from tests.executor.test_stages import bagel, check_bagel, check_minicpm, check_qwen3_omni, qwen, waveforms  # noqa: F401
from tests.models.served import FLOAT32, Reply
from tests.models.test_qwen3_omni import ONE_WORD, STORY, spoken
from tests.nodes import SETTINGS, Nodes, is_alive
from tests.server.served import restarts, wait_until

SPLIT = {"devices": {0: (0,), 1: (1,)}}
NARROW = """
from antiphon.worker import __main__ as worker
from antiphon.executor import stages
from antiphon.worker import host
host.WINDOW = host.MAX_CHOICES = stages.WINDOW = 4
worker.main()
"""
ECHO = """
import os, pickle, sys
def say(message):
    pickle.dump([message], sys.stdout.buffer, protocol=5)
    sys.stdout.flush()
say((pickle.load(sys.stdin.buffer), os.getpid(), dict(os.environ)))
while not isinstance(message := pickle.load(sys.stdin.buffer), str):
    say(message)
sys.exit(message)
"""


@pytest.fixture(scope="module")
def joined():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in SETTINGS.items():
            patch.setenv(name, value)
        patch.setattr(connection, "_addresses", [])
        with closing(Nodes()) as nodes:
            connection.prepare(nodes.address)
            connection.connect(nodes.address)
            yield nodes
            sys.modules["ray"].shutdown()


@pytest.fixture
def nodes(joined):
    joined.have_two()
    return joined


class Echo:
    """A worker that tells what it was given, repeats what it is sent, and ends at any text."""

    def __init__(self, cluster, index):
        self._heard = queue.SimpleQueue()
        self.link = cluster.launch(index, cluster._configs[index], self._heard.put)

    def next(self):
        messages = self._heard.get(timeout=60)
        return messages and messages[0]

    def greeted(self):
        self.config, self.pid, self.environment = self.next()
        return self


@pytest.fixture
def cluster_of(nodes, monkeypatch):
    monkeypatch.setattr("antiphon.executor.process.COMMAND", [sys.executable, "-c", ECHO])

    def cluster_of(*devices, device="cpu"):
        placements = [Placement(devices=own, replica=replica) for replica, own in enumerate(devices)]
        return closing(
            Cluster(
                [EngineConfig(device=device, placement=placement, **nodes.flags) for placement in placements]
            )
        )

    return cluster_of


def echoes(cluster, count):
    return [echo.greeted() for echo in [Echo(cluster, index) for index in range(count)]]


def test_messages_keep_their_order_and_large_ones_pass(nodes, cluster_of, capsys):
    with cluster_of((0,), (1,), (1,)) as cluster:
        workers = echoes(cluster, 3)
        alone, first, second = (nodes.of(each.pid) for each in workers)
        assert alone is not first and first is second
        assert [(each.config.device, each.config.placement.sharers) for each in workers] == [
            ("cpu", 1),
            ("cpu", 2),
            ("cpu", 2),
        ]
        far = next(each for each in workers if nodes.of(each.pid) is nodes.other)
        large = np.arange(25_000_000)
        for message in (*range(1000), large, *range(1000), "Its last words"):
            far.link.send(message)
        assert [far.next() for _ in range(1000)] == [*range(1000)]
        assert np.array_equal(far.next(), large)
        assert [far.next() for _ in range(1001)] == [*range(1000), None]
        assert far.link.stop() == 1 and "Its last words" in capsys.readouterr().err
    wait_until(lambda: not any(psutil.pid_exists(each.pid) for each in workers))


@pytest.mark.slow
def test_each_device_number_is_one_gpu_and_a_parallel_workers_are_on_one_node(nodes, cluster_of):
    with cluster_of((7, 3), (7,), (5,), (9,), device="auto") as cluster:
        workers = echoes(cluster, 4)
        wide, sharer, third, fourth = (
            [(nodes.of(each.pid), gpu) for gpu in each.environment["CUDA_VISIBLE_DEVICES"].split(",")]
            for each in workers
        )
    assert sharer == wide[:1] and len({*wide, *third, *fourth}) == 4
    assert [
        (each.config.device, each.config.placement.devices, each.config.placement.sharers) for each in workers
    ] == [
        ("cuda:0", (0, 1), 2),
        ("cuda:0", (0,), 2),
        ("cuda:0", (0,), 1),
        ("cuda:0", (0,), 1),
    ]


def test_a_cluster_that_is_too_small_says_so(cluster_of, monkeypatch):
    monkeypatch.setattr("antiphon.executor.on_ray.group.PATIENCE_SECONDS", 0)
    monkeypatch.setattr("antiphon.executor.on_ray.group._QUIET_SECONDS", 0.2)
    with cluster_of((0, 1, 2), device="cuda") as cluster:
        echo = Echo(cluster, 0)
        assert "need 3 GPUs, 3 of them on one node, and it has 4" in echo.next().message
        assert echo.next() is None


def test_a_killed_actor_takes_its_worker_and_is_restarted(cluster_of):
    with cluster_of((0,)) as cluster:
        (echo,) = echoes(cluster, 1)
        worker = psutil.Process(echo.pid)
        worker.parent().kill()
        assert "lost with its actor" in echo.next().message and echo.next() is None
        assert echo.link.stop() == -9
        (echo,) = echoes(cluster, 1)
        echo.link.send(1)
        assert echo.next() == 1 and not is_alive(worker)


@pytest.mark.slow
def test_a_frozen_actor_is_restarted(cluster_of):
    with cluster_of((0,)) as cluster:
        (echo,) = echoes(cluster, 1)
        psutil.Process(echo.pid).parent().suspend()
        assert echo.link.effort() == (0, False) and echo.link.stop() == -9
        assert echoes(cluster, 1)[0].pid != echo.pid


@pytest.mark.slow
def test_a_worker_is_replaced_while_another_waits_for_a_node(nodes, cluster_of):
    with cluster_of((0, 1), (2, 3), device="cuda") as cluster:
        workers = echoes(cluster, 2)
        near = [nodes.of(each.pid) for each in workers].index(nodes.head)
        nodes.other.kill()
        assert "lost with its actor" in workers[1 - near].next().message
        waiting = Echo(cluster, 1 - near)
        wait_until(lambda: sys.modules["ray"].cluster_resources()["GPU"] == 2)
        psutil.Process(workers[near].pid).parent().kill()
        assert "lost with its actor" in workers[near].next().message
        assert nodes.of(Echo(cluster, near).greeted().pid) is nodes.head
        nodes.have_two()
        assert nodes.of(waiting.greeted().pid) is nodes.other


class OnRay:
    """A client, with the manners of `Spread`."""

    def __init__(self, nodes, caplog, model, **flags):
        caplog.set_level("INFO", "antiphon")
        self.client, self._log = WorkerClient(EngineConfig(str(model), **flags, **nodes.flags)), caplog

    def __enter__(self):
        self.client.ready.result(120)
        return self

    def __exit__(self, *_):
        self.client.close()

    def pids(self):
        latest = dict(re.findall(r"worker for (.+) is process (\d+)", self._log.text))
        return [int(latest[placement.name]) for placement in self.client.placements]

    async def ask(self, request, units=()):
        reply, left = Reply(), list(units)

        async def next_unit():
            return left.pop(0)

        async with aclosing(self.client.run(request, next_unit=next_unit if units else None)) as events:
            async for event in events:
                reply.append(event)
                if units and not left:
                    break
        return reply

    def run(self, *work):
        async def together():
            async with asyncio.timeout(120):
                results = await asyncio.gather(*work, return_exceptions=True)
                while any(each.load.requests or each.load.pages_held for each in await self.client.loads()):
                    await asyncio.sleep(0.02)
            return results

        return asyncio.run(together())

    def all(self, requests):
        return self.run(*map(self.ask, requests))


def are_apart(nodes, served):
    return {*map(nodes.of, served.pids())} == {nodes.head, nodes.other}


@pytest.mark.slow
def test_qwen3_omnis_goldens_backpressure_and_cancellation_cross_nodes(
    nodes, caplog, qwen, waveforms, monkeypatch
):
    monkeypatch.setattr("antiphon.executor.process.COMMAND", [sys.executable, "-c", NARROW])
    monkeypatch.setattr("antiphon.executor.router.WINDOW", 4)

    async def stall_and_hang_up():
        """All of the text is read, so that only the unread sound can hold the later stages back."""
        request = spoken(STORY, talker={"min_tokens": 4000}, ignore_eos=True, max_tokens=40)
        async with aclosing(served.client.run(request)) as events:
            for _ in range(40):
                while not isinstance(await anext(events), TextDelta):
                    pass
            talker, used = psutil.Process(served.pids()[1]), None
            while used != (used := talker.cpu_times()) or talker.status() == psutil.STATUS_RUNNING:
                await asyncio.sleep(0.2)
            assert isinstance((await served.ask(spoken(ONE_WORD)))[-1], Finished)
            return [each.load.requests for each in await served.client.loads()]

    with OnRay(nodes, caplog, qwen / "tiny", **SPLIT, **FLOAT32) as served:
        assert are_apart(nodes, served)
        check_qwen3_omni(served, qwen, waveforms)
        assert served.run(stall_and_hang_up()) == [[1, 1]]


@pytest.mark.slow
def test_minicpms_goldens_cross_nodes(nodes, caplog, shared):
    cases = minicpm_cases.Cases(shared / "models/minicpm-o")
    with OnRay(nodes, caplog, cases.tiny, **SPLIT, **FLOAT32) as served:
        assert are_apart(nodes, served)
        check_minicpm(served, cases)


@pytest.mark.slow
def test_bagels_cache_crosses_nodes(nodes, caplog, bagel):
    with OnRay(nodes, caplog, bagel.tiny, **SPLIT, **FLOAT32) as served:
        assert are_apart(nodes, served)
        check_bagel(served, bagel)


@pytest.mark.slow
def test_a_tensor_parallel_thinker_feeds_a_talker_on_another_node(nodes, caplog, qwen, waveforms):
    flags = {"devices": {0: (0, 1), 1: (2,)}, "tensor_parallel_size": 2}
    with OnRay(nodes, caplog, qwen / "tiny", **flags, **FLOAT32) as served:
        assert are_apart(nodes, served)
        check_qwen3_omni(served, qwen, waveforms)
        followers = psutil.Process(served.pids()[0]).children()
    assert followers and wait_until(lambda: not any(map(is_alive, followers)))


@pytest.mark.slow
def test_a_hung_worker_is_replaced_and_a_slow_one_is_not(nodes, caplog, tmp_path, monkeypatch):
    monkeypatch.setattr("antiphon.executor.process.COMMAND", puppet.COMMAND)
    with OnRay(nodes, caplog, tmp_path, device="cpu", num_replicas={0: 3}) as served:
        slow, blocked, spinning = served.all(
            SpeechRequest(text=text, voice="puppet") for text in ("step 9", "block", "spin")
        )
        assert isinstance(slow[-1], Finished)
        assert "neither answered nor computed" in blocked.message and "busy, but not" in spinning.message
        wait_until(lambda: all(each.is_up for each in asyncio.run(served.client.loads())))


def lose_a_node(nodes, served, requests, is_due, harm=signal.SIGKILL, then=lambda: None):
    """The replies that were finished, by index. Only those may fail that had begun to answer on the node."""
    doomed = served.client.placements[[*map(nodes.of, served.pids())].index(nodes.other)]
    replies, had_begun = [Reply() for _ in requests], set()

    async def ask(index):
        async for event in served.client.run(requests[index]):
            replies[index].append(event)
            if SOURCE.get() == doomed and not isinstance(event, Started):
                had_begun.add(index)

    async def lose():
        while not (had_begun and is_due(replies)):
            await asyncio.sleep(0.001)
        nodes.other.signal(harm)
        while not restarts(served.client):
            served.client.check()
            await asyncio.sleep(0.01)
        nodes.other.kill()
        then()

    *errors, trouble = served.run(*map(ask, range(len(requests))), lose())
    assert trouble is None and all(isinstance(error, Unavailable | None) for error in errors)
    unfinished = {index for index, reply in enumerate(replies) if not reply.only(Finished)}
    assert {index for index, error in enumerate(errors) if error} == unfinished
    assert unfinished and unfinished <= had_begun
    wait_until(lambda: all(each.is_up for each in asyncio.run(served.client.loads())))
    assert [*map(nodes.of, served.pids())] == [nodes.head] * 2
    return {index: reply for index, reply in enumerate(replies) if index not in unfinished}


@pytest.mark.parametrize("harm", [pytest.param(signal.SIGSTOP, marks=pytest.mark.slow), signal.SIGKILL])
def test_a_lost_node_fails_only_what_had_begun_to_answer_on_it(nodes, caplog, tmp_path, monkeypatch, harm):
    monkeypatch.setattr("antiphon.executor.process.COMMAND", puppet.COMMAND)
    gate = tmp_path / "gate"
    requests = [
        SpeechRequest(text=f"{word} {gate}", voice="puppet") for word in ["await"] * 4 + ["ponder"] * 8
    ]
    with OnRay(nodes, caplog, tmp_path, device="cpu", num_replicas={0: 2}) as served:
        is_due = lambda replies: all(replies) and all(each.only(AudioDelta) for each in replies[:4])  # noqa: E731
        assert len(lose_a_node(nodes, served, requests, is_due, harm, gate.touch)) == 10


@pytest.mark.slow
def test_answers_that_outlive_their_node_are_golden(nodes, caplog, qwen, waveforms):
    cases, requests = goldens.cases_of(qwen) * 4, goldens.requests_of(qwen) * 4
    with OnRay(nodes, caplog, qwen / "tiny", num_replicas={0: 2}, max_num_seqs=2, **FLOAT32) as served:
        survivors = lose_a_node(nodes, served, requests, is_due=any)
    assert len(survivors) > len(requests) / 2  # So some have moved.
    for index, reply in survivors.items():
        assert not goldens.fault(cases[index], waveforms[f"{cases[index]['name']}.waveform"], reply)
