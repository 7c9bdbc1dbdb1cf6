"""A slow step against one that will never end. The looks are taken from inside it, so no clock matters."""

import ctypes
import threading

import numpy as np
import pytest
import torch

from antiphon.engine.headway import Headway
from antiphon.engine.owner import Owner
from antiphon.executor.messages import Pulse
from antiphon.executor.watchdog import TICK_SECONDS, Watchdog
from antiphon.kernels import reference
from tests.engine.rig import Rig, int8
from tests.engine.test_scheduler import generate, text


class Watched:
    """Between two looks passes nearly all the time that a step may go without progress."""

    def __init__(self, headway):
        self.headway, self.hang, self.looks, self.seconds = headway, None, 0, 0.0
        self.watchdog = Watchdog(lambda: (self.seconds, True), max_step_seconds=20)

    def look(self, *_):
        self.looks += 1
        pulse = Pulse(0, True, self.headway.look())
        for _ in range(16):
            self.seconds += TICK_SECONDS
            self.watchdog.hear(pulse)
            self.hang = self.hang or self.watchdog.tick()


def test_a_slow_decoder_step_is_no_hang(tiny_llama, monkeypatch):
    rig = Rig(tiny_llama, backend=reference.TorchBackend(torch.device("cpu"), torch.float32))
    watched, linear = Watched(rig.engine.headway), torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *given: watched.look() or linear(*given))
    rig.run(generate(rig, [text(0, 5)], 0))
    assert watched.seconds > 60 and not watched.hang


@pytest.mark.parametrize("passes", [1, 8, None])
def test_any_torch_network_may_be_slow_but_not_endless(tiny_llama, passes):
    rig, network = Rig(tiny_llama), torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(10)))
    watched = Watched(rig.engine.headway)
    for layer in network:
        layer.register_forward_hook(watched.look)

    def run(items):
        for _ in range(passes or 100):
            network(items[0])
        return items

    rig.run(rig.engine.add_network(run)(Owner(), torch.ones(1)))
    assert watched.hang == (None if passes else "a step made no progress for 20 seconds (--max-step-seconds)")


@pytest.mark.parametrize(("calls", "tasks_a_look", "is_hang"), [(1, 1, False), (1, 0, True), (50, 1, True)])
def test_a_native_program_advances_by_its_tasks(monkeypatch, calls, tasks_a_look, is_hang):
    machine, watched, table = int8()._machine, Watched(Headway()), np.zeros((1, 24), np.int64)
    watched.headway.step = threading.get_ident(), 0.0

    def program(_table, _rows, _step, counters, _yield):
        finished = np.ctypeslib.as_array((ctypes.c_int64 * 2).from_address(counters))
        for _ in range(200 // calls):
            finished += tasks_a_look
            watched.look()

    monkeypatch.setattr(machine, "threads", 1)
    monkeypatch.setattr(machine, "_run_program", program)
    for _ in range(calls):
        machine.run(table, table[0])
    assert bool(watched.hang) == is_hang
