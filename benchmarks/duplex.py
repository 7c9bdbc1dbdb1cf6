"""An hour of duplex input, sent fast: the time a unit takes, the memory, and the cost of evicting."""

import argparse
import asyncio
import statistics
from pathlib import Path
from unittest.mock import patch

import psutil

from antiphon.engine.kv import Kv
from antiphon.runtime.host import Model
from antiphon.types.config import EngineConfig
from antiphon.types.duplex import DuplexRequest, Unit, Window
from benchmarks.gpu.driver import converse, running
from benchmarks.minicpm_cases import Cases
from benchmarks.report import print_table, progress

_PARTS = 6


async def _hold(model: Model, cases: Cases, request: DuplexRequest, count: int) -> None:
    shift, current, evicting = Kv.shift, [0], set[int]()

    async def noted(kv: Kv, start: int, distance: int) -> None:
        evicting.add(current[0])
        await shift(kv, start, distance)

    def unit(index: int) -> Unit:
        current[0] = index
        return Unit(cases.stream[index % len(cases.stream)])

    records = []  # Whether it spoke, its seconds, those of them after its reaction, and the megabytes in use
    with patch.object(Kv, "shift", noted):
        async for reaction, waited, taken in converse(model, request, map(unit, range(count))):
            records.append(
                (
                    reaction.decision == "speak",
                    taken,
                    taken - waited,
                    psutil.Process().memory_info().rss / 1e6,
                )
            )

    def median_ms(part: list, speaks: bool) -> str:
        times = [taken for spoke, taken, *_ in part if spoke == speaks]
        return f"{1000 * statistics.median(times):.1f} ms" if times else ""

    step = count // _PARTS
    parts = {start: records[start : start + step] for start in range(0, step * _PARTS, step)}
    print_table(
        [f"Window `{request.window.mode}`, from minute", "A listening unit", "A speaking unit", "Memory"],
        (
            [f"{start / 60:.0f}", median_ms(part, False), median_ms(part, True), f"{part[-1][3]:.0f} MB"]
            for start, part in parts.items()
        ),
    )
    for kind, speaks in (("listening", False), ("speaking", True)):
        chosen = [each for index, each in enumerate(records) if index in evicting and each[0] == speaks]
        if ratios := [taken / (taken - after) for _, taken, after, _ in chosen]:
            print(
                f"{len(ratios)} {kind} units evicted. Against the same unit without that, the median cost "
                f"{statistics.median(ratios):.2f}× and the worst {max(ratios):.2f}× (goal: 1.5×)."
            )


async def _run(flags: argparse.Namespace) -> None:
    cases = Cases(flags.source)
    async with running(EngineConfig(flags.model or str(cases.tiny))) as model:
        for mode in flags.windows:
            progress(f"{flags.minutes:g} minutes with the window {mode}")
            request = DuplexRequest(speaks=not flags.text_only, seed=0, window=Window(mode))
            await _hold(model, cases, request, round(60 * flags.minutes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--source", type=Path, default=Path("../shared/models/minicpm-o"), help="for its sound"
    )
    parser.add_argument("--model", help="by default, the tiny checkpoint in --source")
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--windows", nargs="+", choices=("basic", "context"), default=("basic", "context"))
    parser.add_argument("--text-only", action="store_true")
    asyncio.run(_run(parser.parse_args()))


if __name__ == "__main__":
    main()
