"""A placement group with a bundle for each device, and an actor in it for each worker."""

import logging
import threading
import time
from collections.abc import Sequence
from typing import Any

import ray

from antiphon.executor.on_ray.actor import ACTOR, Berth
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.errors import LoadError

PATIENCE_SECONDS = 60.0  # For nodes that have yet to join, or for an earlier server to leave
_QUIET_SECONDS = 2.0

logger = logging.getLogger(__name__)


def bundles_of(devices: Sequence[tuple[int, ...]]) -> list[list[int]]:
    """Each worker's devices must be on one node, so those that any worker joins are one bundle."""
    bundles: list[set[int]] = []
    for own in map(set, devices):
        apart = [bundle for bundle in bundles if not bundle & own]
        bundles = [*apart, own.union(*(bundle for bundle in bundles if bundle & own))]
    return sorted(map(sorted, bundles))


class ActorGroup:
    def __init__(self, configs: Sequence[EngineConfig], is_ours: bool) -> None:
        """`is_ours` says that this machine is all there will be."""
        devices = [config.placement.devices or (config.placement.replica,) for config in configs]
        bundles, device = bundles_of(devices), configs[0].device
        if device not in ("auto", "cpu", "cuda"):
            raise LoadError(f"Ray chooses the GPUs, so --device must be auto, cpu or cuda, not {device}.")
        has_gpus = ray.cluster_resources().get("GPU", 0) > 0
        self._kind = "GPU" if device == "cuda" or (device == "auto" and has_gpus) else "CPU"
        self._sizes = [len(bundle) for bundle in bundles]
        self._is_ours = is_ours
        # With no other job to keep out, workers may outnumber the cores, as they may without Ray.
        share = 0.01 if is_ours and self._kind == "CPU" else 1
        self._group = ray.util.placement_group([{self._kind: share * n} for n in self._sizes], "SPREAD")
        processes = tuple(sum(len(own) for own in devices if own[0] in bundle) for bundle in bundles)
        self._berths = [
            Berth(
                self._group,
                index,
                slots=tuple(bundle.index(number) for number in own),
                sharers=max(sum(number in other for other in devices) for number in own),
                processes=processes,
            )
            for own in devices
            for index, bundle in enumerate(bundles)
            if own[0] in bundle
        ]
        self._actors: dict[int, Any] = {}
        self._removed = threading.Event()

    def actor(self, index: int) -> Any:
        """Waits until its bundle has a node. Ray moves a bundle whose node is lost, and the actor with it."""
        berth, began, has_warned = self._berths[index], time.monotonic(), False
        while not berth.nodes()[berth.bundle]:
            waited = time.monotonic() - began
            if waited > _QUIET_SECONDS and (self._is_ours or waited > PATIENCE_SECONDS):
                raise LoadError(self._shortage())
            if waited > _QUIET_SECONDS and not has_warned:
                has_warned = True
                logger.warning("%s Waiting %g s for more.", self._shortage(), PATIENCE_SECONDS)
            if self._removed.wait(0.1):
                raise LoadError("The model has been shut down.")
        if index not in self._actors:
            self._actors[index] = ACTOR.options(scheduling_strategy=berth.strategy).remote(berth)
        return self._actors[index]

    def remove(self) -> None:
        """Its actors go with it."""
        self._removed.set()
        ray.util.remove_placement_group(self._group)

    def _shortage(self) -> str:
        total, free = ray.cluster_resources().get(self._kind, 0), ray.available_resources().get(self._kind, 0)
        together = f", {max(self._sizes)} of them on one node" if max(self._sizes) > 1 else ""
        return (
            f"The Ray cluster is too small: the stages' devices need {sum(self._sizes)} {self._kind}s"
            f"{together}, and it has {total:g}, of which {free:g} are free."
        )
