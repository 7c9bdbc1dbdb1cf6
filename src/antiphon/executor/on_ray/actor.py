"""The actor that holds a worker's place on a node, runs the worker there, and carries its streams.

The worker is the actor's child, and not its thread: one that hangs can then still be measured and killed.
"""

import os
import select
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from antiphon.executor.messages import write_message
from antiphon.executor.process import Child
from antiphon.protocol.config import EngineConfig

PIECE_BYTES = 8 * 2**20
# A transfer costs far more than a message, so what follows one this closely waits and goes with others.
GAP_SECONDS = 0.005


@dataclass(frozen=True)
class Berth:
    """A worker's share of a placement group."""

    group: Any
    bundle: int
    slots: tuple[int, ...]  # Which of the bundle's devices it uses
    sharers: int  # Workers on the busiest of them
    processes: tuple[int, ...]  # That compute in each bundle of the group

    @property
    def strategy(self) -> Any:
        return PlacementGroupSchedulingStrategy(self.group, self.bundle)

    def nodes(self) -> list[str]:
        """Where each bundle is. One that waits for room has an empty name."""
        placed = ray.util.placement_group_table(self.group)["bundles_to_node_id"]
        return [placed[bundle] for bundle in range(len(self.processes))]


@ray.remote(num_cpus=0)
def _gpu_ids() -> list[str]:
    return sorted(map(str, ray.get_gpu_ids()))


class Keeper:
    """Calls name the worker that they are meant for, so that none reaches a later one."""

    def __init__(self, berth: Berth) -> None:
        self._berth = berth
        self._children: dict[int, Child] = {}

    @ray.method(concurrency_group="control", max_task_retries=-1)  # Retried while Ray restarts the actor
    def start(self, life: int, config: EngineConfig, arguments: list[str]) -> str:
        """Gives it the configuration that is true on this node, and returns where it is."""
        while self._children:
            self._children.popitem()[1].stop()
        berth, here = self._berth, ray.get_runtime_context().get_node_id()
        node = next(each for each in ray.nodes() if each["NodeID"] == here)
        cores = min(psutil.cpu_count(logical=False) or 1, int(node["Resources"].get("CPU", 1)))
        # Ray has set this to 1 for the actor, unless the node was started with it.
        raylet = psutil.Process().parent()
        threads = (raylet.environ() if raylet else {}).get("OMP_NUM_THREADS", str(max(1, cores)))
        environment = {**os.environ, "OMP_NUM_THREADS": threads}
        if self._gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(self._gpus[slot] for slot in berth.slots)
            device, sharers = "cuda:0", berth.sharers
        else:
            counts = zip(berth.processes, berth.nodes(), strict=True)
            device, sharers = "cpu", max(1, sum(count for count, where in counts if where == here))
        placement = replace(config.placement, devices=tuple(range(len(berth.slots))), sharers=sharers)
        child = Child([sys.executable, *arguments], env=environment, stderr=subprocess.PIPE, pipesize=2**20)
        self._children[life] = child
        write_message(child.process.stdin, replace(config, device=device, placement=placement))
        return f"process {child.process.pid} on node {here[:8]} at {node['NodeManagerAddress']}"

    @cached_property
    def _gpus(self) -> list[str]:
        count = self._berth.group.bundle_specs[self._berth.bundle].get("GPU")
        asking = _gpu_ids.options(num_gpus=count, scheduling_strategy=self._berth.strategy)
        return ray.get(asking.remote()) if count else []

    def write(self, life: int, data: bytes) -> None:
        self._children[life].process.stdin.write(data)
        self._children[life].process.stdin.flush()

    @ray.method(concurrency_group="output")
    def read(self, life: int) -> Iterator[bytes | str | int]:
        """The worker's output as bytes and its log as text, and last its exit status."""
        child, due = self._children[life], 0.0
        with child.process.stdout as output, child.process.stderr as log:
            held = {log: bytearray(), output: bytearray()}
            pipes = [*held]
            while output in pipes:
                patience = max(0, due - time.monotonic()) if any(held.values()) else None
                for pipe in select.select(pipes, [], [], patience)[0]:
                    held[pipe] += (data := pipe.read1(2**20))
                    if not data:
                        pipes.remove(pipe)
                if time.monotonic() >= due or len(held[output]) >= PIECE_BYTES or output not in pipes:
                    if held[log]:
                        yield held[log].decode(errors="replace")
                    if held[output]:
                        yield bytes(held[output])
                    held, due = {log: bytearray(), output: bytearray()}, time.monotonic() + GAP_SECONDS
        yield child.stop()

    @ray.method(concurrency_group="control")
    def effort(self, life: int) -> tuple[float, bool]:
        return self._children[life].effort()

    @ray.method(concurrency_group="control")
    def stop(self, life: int) -> int:
        return self._children[life].stop()


# It asks for no resources itself: a fraction of a GPU could not say which of its bundle's it means.
ACTOR = ray.remote(
    num_cpus=0, max_restarts=-1, concurrency_groups={"output": 1, "control": 1}, enable_task_events=False
)(Keeper)
