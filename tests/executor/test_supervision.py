"""A worker that dies, hangs or is merely slow."""

import asyncio
import re
from contextlib import closing

import psutil
import pytest

from antiphon.executor.client import WorkerClient
from antiphon.executor.messages import Pulse
from antiphon.executor.process import Child
from antiphon.executor.watchdog import TICK_SECONDS, Watchdog
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.errors import AntiphonError, LoadError, OutOfMemory, Unavailable
from antiphon.protocol.events import Finished
from antiphon.protocol.requests import SpeechRequest
from tests.puppet import QUICK
from tests.server.served import restarts, wait_until


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name, value in QUICK.items():
        monkeypatch.setattr(f"antiphon.executor.{name}", value)
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


@pytest.fixture
def client(folder):
    with closing(WorkerClient(EngineConfig(str(folder)))) as client:
        client.ready.result(60)
        yield client


def workers():
    return [each for each in psutil.Process().children() if each.cmdline() == QUICK["process.COMMAND"]]


def ask(client, *texts, then=lambda: None):
    """Each request's last event or its error. `then` is called once the first is under way."""

    async def one(text):
        async for event in client.run(SpeechRequest(text=text, voice="puppet")):
            if text is texts[0] and hasattr(event, "samples"):
                then()
        return event

    async def together():
        return await asyncio.wait_for(asyncio.gather(*map(one, texts), return_exceptions=True), 120)

    return asyncio.run(together())


def is_back(client):
    return isinstance(ask(client, "hello")[0], Finished)


@pytest.mark.parametrize(
    ("text", "harm", "why"),
    [
        ("await never", psutil.Process.kill, "stopped with exit status -9"),
        ("await never", psutil.Process.suspend, "neither answered nor computed"),
        ("block", id, "neither answered nor computed"),
        ("spin", id, "busy, but not with the model"),
        ("poison", id, "stopped with exit status 1"),
        ("crash", id, "stopped with exit status 1"),
    ],
)
def test_a_lost_worker_fails_its_requests_and_is_replaced(client, text, harm, why):
    (first,) = workers()
    for error in ask(client, text, "await never", then=lambda: harm(first)):
        assert isinstance(error, Unavailable) and why in error.message
    wait_until(lambda: is_back(client))
    assert (restarts(client), first.is_running(), len(workers())) == (1, False, 1)


def test_a_step_may_take_longer_than_a_hang_is_borne(client):
    assert isinstance(ask(client, "step 3")[0], Finished) and not restarts(client)


def test_only_a_step_that_makes_no_headway_is_held_to_the_limit(folder):
    with closing(WorkerClient(EngineConfig(str(folder)), max_step_seconds=1)) as client:
        client.ready.result(60)
        assert isinstance(ask(client, "climb 3")[0], Finished)
        assert "made no progress for 1 seconds" in ask(client, "step 600")[0].message


@pytest.mark.skipif(not psutil.LINUX, reason="needs each thread's status")
def test_a_worker_that_waits_for_a_runnable_child_is_runnable():
    child = Child(["sh", "-c", "(while :; do :; done) & wait"])
    with child.process:
        try:
            worker = psutil.Process(child.process.pid)
            wait_until(lambda: worker.children() and worker.status() == psutil.STATUS_SLEEPING)
            assert child.effort()[1]
        finally:
            child.stop()


def test_a_failure_in_one_request_spares_the_others(client):
    raised, vanished, starved, spared = ask(client, "raise secret", "vanish", "allocate", "step 0.1")
    assert type(raised) is type(vanished) is AntiphonError and "secret" not in raised.message
    assert isinstance(starved, OutOfMemory) and isinstance(spared, Finished) and not restarts(client)


def test_restarts_back_off_until_the_model_loads_again(client, folder, caplog):
    folder.rmdir()
    workers()[0].kill()
    wait_until(lambda: len(caplog.messages) >= 3)
    assert re.findall(r"another in (\S+) s", caplog.text)[:3] == ["0.1", "0.2", "0.4"]
    with pytest.raises(Unavailable, match="folder has gone"):
        client.check()
    assert (client.info.name, asyncio.run(client.loads())[0].load.requests) == ("puppet", 0)
    folder.mkdir()
    wait_until(lambda: is_back(client))
    client.close()
    assert not workers() and "shut down" in ask(client, "hello")[0].message


def test_a_model_that_never_loaded_is_not_tried_again(folder):
    with closing(WorkerClient(EngineConfig(str(folder / "gone")))) as client:
        assert isinstance(client.ready.exception(60), LoadError)
        assert not restarts(client) and not workers()


@pytest.mark.parametrize(
    ("share", "is_runnable", "is_stepping", "seconds"),
    [
        (0, False, None, (5, 9)),  # Stopped
        (0.001, False, True, (5, 9)),  # A deadlock in a step; pings cost a little.
        (1, True, False, (5, 9)),  # A loop without end in a request's logic
        (1, True, True, (100, 103)),
        (1, False, None, (100, 103)),  # Native code that holds the GIL
        (0, True, True, (100, 103)),  # Starved of a core, or paged out
    ],
)
def test_how_long_each_kind_of_silence_is_borne(share, is_runnable, is_stepping, seconds):
    now = 0.0
    watchdog = Watchdog(lambda: (7 + share * now, is_runnable), max_step_seconds=100)
    for turns in range(500):  # Idle, but well
        assert not watchdog.tick()
        watchdog.hear(Pulse(turns, False))
    while not watchdog.tick():
        now += TICK_SECONDS
        if is_stepping is not None:
            watchdog.hear(Pulse(500, is_stepping))
    assert seconds[0] <= now <= seconds[1]
