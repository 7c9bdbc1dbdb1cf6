"""Starts workers on Ray, which is imported only when the first of them is."""

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from antiphon.executor.on_ray import connection
from antiphon.executor.supervisor import Link
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.errors import LoadError

if TYPE_CHECKING:
    from antiphon.executor.on_ray.group import ActorGroup


class Cluster:
    def __init__(self, configs: Sequence[EngineConfig]) -> None:
        """One configuration for each worker."""
        self._configs = configs
        self._address = configs[0].ray_address
        self._group: ActorGroup | None = None
        self._links: dict[int, Link] = {}
        self._is_closed = False
        self._lock = threading.Lock()

    def launch(
        self, index: int, config: EngineConfig, deliver: Callable[[list[object] | None], None]
    ) -> Link:
        """Waits for neither the cluster nor room on it. What goes wrong with those is delivered."""
        with self._lock:
            connection.prepare(self._address)
            from antiphon.executor.on_ray.link import ActorLink

            link = self._links[index] = ActorLink(config, lambda: self._actor(index), deliver)
        return link

    def close(self) -> None:
        with self._lock:
            group, self._group, self._is_closed = self._group, None, True
        for link in list(self._links.values()):
            link.stop()
        if group:
            group.remove()

    def _actor(self, index: int) -> Any:
        from antiphon.executor.on_ray.group import ActorGroup

        is_ours = connection.connect(self._address)
        with self._lock:
            if self._is_closed:
                raise LoadError("The model has been shut down.")
            group = self._group = self._group or ActorGroup(self._configs, is_ours)
        return group.actor(index)
