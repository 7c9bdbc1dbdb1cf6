"""Several workers' hosts in this process, joined by the real router. Every message is pickled on its way."""

import asyncio
import itertools
import pickle
from functools import partial

import torch

from antiphon.executor.affinity import Marks
from antiphon.executor.messages import Cancel, Emitted, More, Submit
from antiphon.executor.placement import placed
from antiphon.executor.router import Line, Router
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.errors import Unavailable
from antiphon.worker.host import Host
from antiphon.worker.loading import load_model
from tests.models.served import Reply


def _carried(message):
    return pickle.loads(pickle.dumps(message, protocol=5))


class Spread:
    def __init__(self, model, **flags):
        self._runner, self._ids, threads = asyncio.Runner(), itertools.count(), torch.get_num_threads()
        configs, self._loop = placed(EngineConfig(model and str(model), **flags)), self._runner.get_loop()
        stages = range(1 + max(each.placement.stages[-1] for each in configs))
        copies = [sum(stage in each.placement.stages for each in configs) for stage in stages]
        self.router = Router(copies, lambda stage: Unavailable(f"Stage {stage} is away."))
        self.hosts, self.engines, self.lines, self._computing = [], [], [], set()
        for index, config in enumerate(configs):
            engine = (loaded := load_model(config)).engine
            self.engines.append(engine)
            self.hosts.append(Host(loaded, partial(self._from_worker, index)))
            self.lines.append(Line(config.placement.stages, partial(self._to_worker, index)))
            self.router.add(self.lines[-1])
            self._computing.add(self._loop.create_task(engine.run()))
            self._runner.run(self.hosts[-1].warm_up())
        torch.set_num_threads(threads)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._runner.close()

    def _to_worker(self, index, message):
        self._loop.call_soon(self.hosts[index].receive, _carried(message))

    def _from_worker(self, index, messages):
        for message in _carried(messages):
            self.router.receive(self.lines[index], message)

    def replace(self, index):
        """As if that worker had died, and another had taken its place."""
        old = self.lines[index]
        for leg in old.legs:
            old.send(Cancel(leg.id))
        self.router.remove([old], Unavailable("The worker was lost."))
        self.lines[index] = Line(old.stages, old.send)
        self.router.add(self.lines[index])

    async def events(self, request, units=None):
        request_id, inbox = next(self._ids), asyncio.Queue()
        self.router.open(Submit.of(request_id, request), inbox.put_nowait, Marks())
        try:
            while isinstance(message := await inbox.get(), Emitted):
                self.router.note_read(message.request_id)
                yield message.event
                if units is not None:
                    if not (unit := next(units, None)):
                        return
                    self.router.pass_on(More(request_id, unit))
            if message.error:
                raise message.error
        finally:
            self.router.cancel(request_id)

    async def ask(self, request, units=None):
        return Reply([event async for event in self.events(request, units and iter(units))])

    def run(self, *work):
        """Each piece's result or error. Afterwards nothing may be left open on any worker."""

        async def together():
            async with asyncio.timeout(120):
                results = await asyncio.gather(*work, return_exceptions=True)
                while asyncio.all_tasks() - self._computing != {asyncio.current_task()}:
                    await asyncio.sleep(0.01)
                await asyncio.sleep(0.01)
            return results

        results = self._runner.run(together())
        for load in (host.load() for host in self.hosts):
            assert (load.requests, load.open_streams, load.pages_held) == (0, 0, 0)
        assert not self.router.is_busy
        return results

    def all(self, requests):
        return self.run(*map(self.ask, requests))
