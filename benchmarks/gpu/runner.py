"""Runs each part in a process of its own, which gives the card back when it ends, and keeps the results."""

import json
import multiprocessing
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from itertools import groupby
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.gpu.trial import Part, Result, Trial, perform

GROUP_SECONDS = 8 * 60
FAILED, INCOMPLETE = 1, 3
_DYING_SECONDS = 10
_PRELOADED = [
    "benchmarks",
    "antiphon.worker.loading",
    "transformers.modeling_utils",
    "transformers.generation.utils",
]


class Runner:
    def __init__(self, source: Path, output: Path | None, is_dry: bool, seconds: float, jobs: int) -> None:
        """`seconds` are for each group, and the parts' limits grow or shrink with them."""
        self._source, self._output, self._is_dry = source, output, is_dry
        self._seconds, self._jobs = seconds, jobs
        self._results: list[Result] = []
        self._writing = threading.Lock()
        # Imports take longer than a tiny part. But CUDA does not survive a fork, and an import may start it.
        self._processes = multiprocessing.get_context("forkserver" if is_dry else "spawn")
        self._processes.set_forkserver_preload(_PRELOADED)
        if output:
            output.parent.mkdir(parents=True, exist_ok=True)

    def run(self, first: Part, groups: Sequence[Sequence[Part]]) -> int:
        """The exit status. Nothing else is tried if `first` does not hold."""
        start = time.monotonic()
        self.run_group([first])
        if status := self._status([first]):
            return status
        spent = time.monotonic() - start
        for index, group in enumerate(groups):
            self.run_group(group, 0 if index else spent)
        return self._sum_up([part for group in groups for part in group])

    def run_group(self, group: Sequence[Part], spent: float = 0) -> None:
        deadline = time.monotonic() + self._seconds - spent
        for is_timed, parts in groupby(group, lambda part: part.is_timed):
            with ThreadPoolExecutor(1 if is_timed else self._jobs) as threads:
                list(threads.map(partial(self._run_part, deadline), parts))

    def _keep(self, result: Result) -> None:
        with self._writing:
            self._results.append(result)
            print(result, flush=True)
            if self._output:
                with self._output.open("a") as file:
                    print(json.dumps(asdict(result) | {"is_dry": self._is_dry}), file=file)

    def _run_part(self, deadline: float, part: Part) -> None:
        start = time.monotonic()
        if (seconds := min(part.seconds * self._seconds / GROUP_SECONDS, deadline - start)) <= 0:
            return self._keep(Result(part.name, "the part", "skipped", "its group has no time left"))
        reader, writer = self._processes.Pipe(duplex=False)
        with reader, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            data, earlier = self._source / part.data, self._results.copy()
            trial = Trial(part.name, self._is_dry, data, Path(scratch), earlier, writer.send)
            process = self._processes.Process(target=perform, args=(part, trial, writer, seconds))
            with writer:
                process.start()
            try:
                fault = self._listen(reader, start + seconds)
            except EOFError:
                process.join(_DYING_SECONDS)
                fault = f"its process ended with status {process.exitcode}"
            finally:
                process.kill()
                process.join(_DYING_SECONDS)
        if fault := fault or (not self._of([part]) and "it gave no result"):
            self._keep(Result(part.name, "the part", "FAILED", fault))
        print(f"{part.name} took {time.monotonic() - start:.0f} s of its {seconds:.0f}.", flush=True)

    def _listen(self, reader: Connection, deadline: float) -> str | None:
        while (left := deadline - time.monotonic()) > 0 and reader.poll(left):
            if (result := reader.recv()) is None:
                return None
            self._keep(result)
        return "it ran out of time (--minutes)"

    def _of(self, parts: Iterable[Part]) -> list[Result]:
        names = {part.name for part in parts}
        return [result for result in self._results if result.part in names]

    def _status(self, parts: Sequence[Part]) -> int:
        if any(result.verdict == "FAILED" for result in self._of(parts)):
            return FAILED
        needed = self._of(part for part in parts if not part.is_optional)
        return INCOMPLETE if any(result.verdict == "skipped" for result in needed) else 0

    def _sum_up(self, parts: Sequence[Part]) -> int:
        """Short, since often only the end of a log comes back."""
        print()
        for part in parts:
            counts = Counter(result.verdict for result in self._of([part]))
            print(f"{part.name}: {', '.join(f'{verdict} {count}' for verdict, count in counts.items())}")
            for result in [each for each in self._of([part]) if each.verdict in ("FAILED", "skipped")][:3]:
                print(f"  {result}")
        status = self._status(parts)
        ending = {
            0: "All held.",
            FAILED: "FAILED.",
            INCOMPLETE: "What ran held, but some of it could not run.",
        }
        print(ending[status] + " This was a dry run, which says nothing of a GPU." * self._is_dry, flush=True)
        return status
