"""The real server and worker around a model that does as it is told, with no torch to wait for.

`COMMAND` alone is the worker. With arguments it is `antiphon`, with a watchdog that is five times as quick.
"""

import asyncio
import itertools
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from antiphon.engine.right_of_way import RightOfWay
from antiphon.protocol.errors import LoadError
from antiphon.protocol.events import AudioDelta, Finished, Started, TextDelta
from antiphon.protocol.info import ModelInfo
from antiphon.protocol.requests import SpeechRequest
from antiphon.worker.host import Loaded

ROOT = str(Path(__file__).parents[1])
COMMAND = [sys.executable, "-c", f"import sys; sys.path.append({ROOT!r}); import tests.puppet as p; p.main()"]
QUICK = {"watchdog.TICK_SECONDS": 0.1, "supervisor.FIRST_DELAY_SECONDS": 0.1, "process.COMMAND": COMMAND}


def compute(seconds):
    """Keeps a tenth of a core busy."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(200_000))
        time.sleep(0.02)


class Puppet:
    """Both the model and its engine. A request's text is a word, and then a number or a file."""

    info = ModelInfo("puppet", 512, hears=False, sight=None, voices=("puppet",), reads_aloud=True)

    def __init__(self):
        self.steps, self.marks = asyncio.Queue(), itertools.repeat(0)
        self.engine = SimpleNamespace(
            run=self._step,
            trace=None,
            right_of_way=RightOfWay(),
            headway=SimpleNamespace(look=lambda: next(self.marks)),
            schedulers=[],
            blocks=SimpleNamespace(busy=0, size=1),
        )

    async def _step(self):
        while True:
            seconds, done = await self.steps.get()
            compute(seconds)
            done.set()

    async def warm_up(self, scope):
        pass

    async def run(self, scope, request, out):
        is_speech = isinstance(request, SpeechRequest)
        text = request.text if is_speech else request.messages[-1].parts[0]
        word, _, argument = text.partition(" ")
        await out.send(Started())
        while word == "ponder" and not Path(argument).exists():
            await asyncio.sleep(0.02)
        await out.send(
            AudioDelta(0, np.zeros(240, np.float32), 24_000) if is_speech else TextDelta(0, 0, word, ())
        )
        await asyncio.sleep(0.01)
        match word:
            case "await":
                while not Path(argument).exists():
                    await asyncio.sleep(0.02)
            case "step" | "climb":
                self.marks = itertools.count() if word == "climb" else itertools.repeat(0)
                self.steps.put_nowait((float(argument), done := asyncio.Event()))
                await done.wait()
            case "crash":
                self.steps.put_nowait(None)
                await asyncio.Event().wait()
            case "block":
                time.sleep(600)
            case "spin":
                while True:
                    pass
            case "raise":
                raise KeyError(argument)
            case "poison":
                sys.modules["torch"] = SimpleNamespace(cuda=SimpleNamespace(is_initialized=lambda: True))
                sys.modules["torch"].cuda.synchronize = lambda: 1 / 0
                raise RuntimeError("CUDA error")
            case "vanish":
                raise asyncio.CancelledError
            case "allocate":
                bytearray(2**60)
        await out.send(Finished(0, "stop"))


def load_model(config, announce):
    if config.model and not Path(config.model).exists():
        raise LoadError("The puppet's folder has gone.")
    puppet = Puppet()
    return Loaded(puppet, puppet.engine)


def main():
    if len(sys.argv) == 1:
        sys.modules["antiphon.worker.loading"] = sys.modules[__name__]
        from antiphon.worker.__main__ import main
    else:
        from antiphon.cli import listening
        from antiphon.cli.main import main
        from antiphon.executor import client  # noqa: F401

        listening.REFRESH_SECONDS = 0.1
        for name, value in QUICK.items():
            module, constant = name.split(".")
            setattr(sys.modules[f"antiphon.executor.{module}"], constant, value)
    main()
