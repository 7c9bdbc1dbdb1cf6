"""From `devices` and `num_replicas` to the workers that run each stage."""

import logging
from collections import Counter
from dataclasses import replace
from itertools import count, cycle, islice

from antiphon.executor.gpus import gpu_count
from antiphon.protocol.config import EngineConfig, Placement

logger = logging.getLogger(__name__)

_Place = tuple[int, int]  # A device, and which of the workers on it


def _within(config: EngineConfig, gpus: int) -> EngineConfig:
    """A file that was written for more GPUs still serves."""
    lacking = [stage for stage, numbers in config.devices.items() if max(numbers) >= gpus]
    for stage in lacking:
        logger.warning("This machine has %d GPU(s), so stage %d's placement is set aside.", gpus, stage)
    return replace(
        config,
        devices={stage: each for stage, each in config.devices.items() if stage not in lacking},
        num_replicas={stage: each for stage, each in config.num_replicas.items() if stage not in lacking},
        tensor_parallel_size=1 if 0 in lacking else config.tensor_parallel_size,
    )


def _ranks(config: EngineConfig, stage: int, taken: set[int], gpus: int) -> list[tuple[int, ...]]:
    """Each replica's devices. If there are too few, they are used again."""
    width, copies = config.tensor_parallel_size if stage == 0 else 1, config.num_replicas.get(stage, 1)
    if len(listed := config.devices.get(stage, ())) > width * copies:
        remedy = "num_replicas" if stage else "num_replicas or tensor_parallel_size"
        logger.warning("Stage %d uses %d of its `devices`: %s would use more.", stage, width * copies, remedy)
    index = config.device.partition(":")[2]
    unused = (number for number in count(int(index) if index.isdecimal() else 0) if number not in taken)
    wraps = gpus >= width and (stage or copies > 1)
    numbers = cycle(listed) if listed else (number % gpus if wraps else number for number in unused)
    return [tuple(islice(numbers, width)) for _ in range(copies)]


def placements(config: EngineConfig) -> list[Placement]:
    """Stages on one device share a worker. A stage that is not placed goes with the one before it.

    Only the model knows how many stages it has, so none is listed past the last that `config` names.
    """
    if not (config.devices or config.num_replicas or config.tensor_parallel_size > 1):
        return [Placement()]
    is_local = config.distributed_executor_backend != "ray" and config.device != "cpu"
    if gpus := gpu_count() if is_local else 0:
        config = _within(config, gpus)
    devices: dict[_Place, tuple[int, ...]] = {}
    hosts: list[list[_Place]] = []
    stages = 1 + max([0, *config.devices, *config.num_replicas, *config.stage_shares])
    for stage in range(stages):
        if stage and stage not in config.devices and config.num_replicas.get(stage, 1) == 1:
            hosts.append(hosts[-1])
            continue
        hosts.append([])
        for ranks in _ranks(config, stage, {number for each in devices.values() for number in each}, gpus):
            place = ranks[0], sum(device == ranks[0] for device, _ in hosts[-1])
            devices.setdefault(place, ranks)
            hosts[-1].append(place)
    on_device = Counter(number for ranks in devices.values() for number in ranks)
    result: list[Placement] = []
    for place, ranks in devices.items():
        own = tuple(stage for stage in range(stages) if place in hosts[stage])
        # A worker uses its own copy of a stage, unless that would leave another copy without work.
        local = [stage for stage in own if stage and {*hosts[stage]} <= {*hosts[stage - 1]}]
        routed = tuple(stage + 1 for stage in own if stage + 1 < stages and stage + 1 not in local)
        sharers = max(on_device[number] for number in ranks) if gpus else on_device.total()
        result.append(Placement(own, routed, ranks, sharers, sum(own[0] in other.stages for other in result)))
    called = {stage for placement in result for stage in placement.routed}
    return [
        replace(
            placement,
            is_last=stages - 1 in placement.stages,
            called=tuple(stage for stage in placement.stages if stage in called),
            colocated=sum(
                placement.stages[0] in each.stages and placement.devices[0] in each.devices for each in result
            ),
        )
        for placement in result
    ]


def placed(config: EngineConfig) -> list[EngineConfig]:
    """Each worker's own configuration."""
    configs, every = [], placements(config)
    stages = {stage for placement in every for stage in placement.stages}
    for index, placement in enumerate(every):
        own = replace(
            config, placement=placement, trace=config.trace and config.trace + f".{index}" * bool(index)
        )
        own = replace(own, tensor_parallel_size=len(placement.devices) or 1)
        if 0 not in placement.stages:
            own = replace(own, max_num_seqs=config.talker_max_num_seqs or config.max_num_seqs)
        if len(placement.stages) < len(stages):
            shares = [config.stage_shares.get(stage, {}) for stage in placement.stages]
            total = {name: sum(each.get(name, 0) for each in shares) for name in shares[0]}  # Or no limit
            part = min(1.0, total.get("gpu_memory_utilization", 0))
            size = int(total.get("kv_cache_memory_bytes", 0))
            own = replace(own, gpu_memory_utilization=part or None, kv_cache_memory_bytes=size or None)
        configs.append(own)
    return configs
