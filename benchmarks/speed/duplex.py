"""An hour of duplex input, sent fast: the time a unit takes, the memory, and the cost of evicting."""

import argparse
import asyncio
import gc
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

from antiphon.engine.kv import Kv
from antiphon.engine.span import Span
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.duplex import DuplexRequest, Unit, Window
from antiphon.tasks import Model
from benchmarks.gpu.driver import converse, running
from benchmarks.harness.report import print_table, progress
from benchmarks.inputs.minicpm_cases import Cases

_PARTS = 6
_KINDS = {"listening": False, "speaking": True}


@dataclass
class _Record:
    rows: int = 0  # That all decoders were fed: a measure of work that no other process disturbs
    evicts: bool = False
    speaks: bool = False
    reply_seconds: float = 0
    seconds: float = 0  # With its eviction
    megabytes: float = 0


async def _hold(model: Model, cases: Cases, request: DuplexRequest, count: int) -> list[_Record]:
    shift, feed, records = Kv.shift, Kv.feed, [_Record()]  # The first is for the opening context.

    def shifting(kv: Kv, start: int, distance: int) -> Any:
        records[-1].evicts = True
        return shift(kv, start, distance)

    def feeding(kv: Kv, *spans: Span, **options: Any) -> Any:
        records[-1].rows += sum(len(span.tokens) for span in spans)
        return feed(kv, *spans, **options)

    def units() -> Iterator[Unit]:
        for index in range(count):
            records.append(_Record(megabytes=psutil.Process().memory_info().rss / 1e6))
            yield Unit(cases.stream[index % len(cases.stream)])

    with patch.object(Kv, "shift", shifting), patch.object(Kv, "feed", feeding):
        times = [(each.decision, *taken) async for each, *taken in converse(model, request, units())]
    for record, (decision, waited, taken) in zip(records[1:], times, strict=True):
        record.speaks, record.reply_seconds, record.seconds = decision == "speak", waited, taken
    return records[1:]


def _typical(records: list[_Record]) -> str:
    if not records:
        return ""
    seconds = statistics.median(each.seconds for each in records)
    return f"{1000 * seconds:.1f} ms, {statistics.mean(each.rows for each in records):.0f} rows"


def _report(mode: str, records: list[_Record]) -> None:
    step, rows = len(records) // _PARTS, []
    for start in range(0, step * _PARTS, step):
        part = records[start : start + step]
        times = (_typical([each for each in part if each.speaks == speaks]) for speaks in _KINDS.values())
        rows.append([f"{start / 60:.0f}", *times, f"{part[-1].megabytes:.0f} MB"])
    print_table([f"Window `{mode}`, from minute", *(f"A {kind} unit" for kind in _KINDS), "Memory"], rows)
    for kind, speaks in _KINDS.items():
        chosen = [each for each in records if each.evicts and each.speaks == speaks]
        if ratios := sorted(each.seconds / each.reply_seconds for each in chosen):
            print(
                f"{len(ratios)} {kind} units evicted. Against the same unit without that, the median cost "
                f"{statistics.median(ratios):.2f}×, the 99th centile {ratios[len(ratios) * 99 // 100]:.2f}× "
                f"and the worst {ratios[-1]:.2f}× (goal: 1.5×)."
            )


async def _run(flags: argparse.Namespace) -> None:
    cases = Cases(flags.source)
    async with running(EngineConfig(flags.model or str(cases.tiny))) as model:
        gc.freeze()  # As a worker does, or a full collection walks all of torch.
        for mode in flags.windows:
            progress(f"{flags.minutes:g} minutes with the window {mode}")
            request = DuplexRequest(speaks=not flags.text_only, seed=0, window=Window(mode))
            _report(mode, await _hold(model, cases, request, round(60 * flags.minutes)))
        gc.unfreeze()  # Or native modules report leaks at exit.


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
