"""A part of the command, and what it has to work with in its own process."""

import asyncio
import faulthandler
import gc
import inspect
import math
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal, TypeVar

Size = TypeVar("Size")
Verdict = Literal["holds", "FAILED", "skipped", "measured"]
_OURS = ("antiphon", "benchmarks", "tests")


@dataclass(frozen=True)
class Part:
    name: str
    function: str  # As "module:name", in this package. It takes a `Trial`, and then the arguments.
    seconds: float  # Its limit, in a group of eight minutes
    arguments: tuple[object, ...] = ()
    is_timed: bool = True  # Or else it may share the card.
    families: tuple[str, ...] = ()  # The packages of `antiphon.models` that it runs
    data: str = ""  # Its folder under --source
    is_optional: bool = False  # Nothing of it runs on the card, so a run without it is still complete.


@dataclass(frozen=True)
class Result:
    part: str
    name: str
    verdict: Verdict
    note: str = ""
    value: float | None = None

    def __str__(self) -> str:
        return f"{self.verdict:8} {self.part}: {self.name}" + (f": {self.note}" if self.note else "")


class Lacking(Exception):
    """This machine does not have what its message names."""


def _lack(error: BaseException | None) -> str | None:
    while error and not isinstance(error, Lacking | ModuleNotFoundError):
        error = error.__cause__
    if isinstance(error, ModuleNotFoundError):
        # One that is missing from a library that is here has been renamed, which is our fault.
        library = (error.name or _OURS[0]).partition(".")[0]
        return None if library in _OURS or sys.modules.get(library) else library
    return error and str(error)


@dataclass
class Trial:
    part: str
    is_dry: bool
    data: Path
    scratch: Path  # An empty folder
    earlier: Sequence[Result]
    send: Callable[[Result], object]

    @property
    def device(self) -> str:
        return self.sized("cuda", "cpu")

    def sized(self, full: Size, tiny: Size) -> Size:
        return tiny if self.is_dry else full

    def check(self, name: str, holds: bool, note: str = "") -> None:
        self.send(Result(self.part, name, "holds" if holds else "FAILED", note))

    def figure(self, name: str, value: float, unit: str = "", goal: str = "") -> None:
        note = f"{value:.4g} {unit}".strip() + (f" (goal: {goal})" if goal else "")
        self.send(Result(self.part, name, "measured" if math.isfinite(value) else "FAILED", note, value))

    def measured(self, part: str, name: str) -> float | None:
        return next((each.value for each in self.earlier if (each.part, each.name) == (part, name)), None)

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        """An exception fails the step, and the part goes on."""
        try:
            yield
        except Exception as error:
            if lack := _lack(error):
                self.send(Result(self.part, name, "skipped", f"needs {lack}"))
            else:
                traceback.print_exc()
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                self.check(name, False, " ".join(f"{type(error).__name__}: {error}".split())[:300])


def perform(part: Part, trial: Trial, pipe: Connection, seconds: float) -> None:
    """All that a part's process does. `None` tells the runner that it came to its end."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(0.97 * seconds)  # Shows where it hangs, just before it is ended.
    with trial.step("the part"):
        import_module("tqdm").tqdm.set_lock(threading.RLock())  # Its own would be reported as a leak.
        if not trial.data.is_dir() and part.data:
            raise Lacking(f"{trial.data} (--source)")
        module, _, name = part.function.partition(":")
        function = getattr(import_module(module if "." in module else f"{__package__}.{module}"), name)
        gc.freeze()  # Or each collection walks all of torch.
        if inspect.iscoroutine(work := function(trial, *part.arguments)):
            asyncio.run(work)
    sys.stdout.flush()
    pipe.send(None)
    os._exit(0)  # A card in a bad state can hang a tidy exit.
