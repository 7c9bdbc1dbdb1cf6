"""Soaks each family of models in turn, on a server of its own on loopback.

python -m benchmarks.load.soak [--requests 10000] [--models qwen3-omni bagel ...]

Eight clients send requests to a server with a small cache. Some hang up, read slowly, are spoiled, or are
random events on a socket. In the last fifth, the worker is killed twice and frozen twice. It fails unless:

- Every request ends, and only those that lost their worker or were spoiled end with an error other than 429.
- Every seeded answer has the text of its solo run, and its samples and pixels to within 3 steps of rounding.
- No cache page, stream or conversation is held afterwards.
- Idle memory grows under 5% after the warm-up: each kind of request three at once, then the first quarter.
- A lost worker is noticed within 10 seconds.
"""

import argparse
import asyncio
import sys
import time

from benchmarks.harness.report import print_machine, print_table, progress
from benchmarks.load.soak.models import MODELS, add_model_arguments, serve_model
from benchmarks.load.soak.run import Plan, Soak

_COUNTS = (
    "requests",
    "compared",
    "hang-up",
    "slow reader",
    "bad input",
    "random events",
    "kills",
    "lost with a worker",
    "429",
)
_NOTICE_SECONDS = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000, help="over all the models")
    parser.add_argument("--kills", type=int, default=4, help="for each model")
    parser.add_argument("--clients", type=int, default=8)
    add_model_arguments(parser)
    flags = parser.parse_args()
    rows, problems, shares = [], [], sum(MODELS[name][0] for name in flags.models)
    for name in flags.models:
        count, began = -(-flags.requests * MODELS[name][0] // shares), time.monotonic()
        plan = Plan(count, flags.kills, flags.clients, floods=name != "smolvlm", seed=flags.seed)
        with serve_model(name, flags.shared) as server:
            outcome = asyncio.run(Soak(server.url, server.process, flags.shared / "media", plan).run())
        if outcome.slowest_notice > _NOTICE_SECONDS:
            outcome.problems.append(f"A lost worker went unnoticed for {outcome.slowest_notice:.1f} s.")
        memory = f"{outcome.warm_bytes / 1e6:.0f} MB", f"{outcome.growth:+.1%}"
        times = f"{outcome.slowest_notice:.1f} s", f"{time.monotonic() - began:.0f} s"
        rows.append(
            [name, *(outcome.counts[each] for each in _COUNTS), *memory, *times, len(outcome.problems)]
        )
        problems += [f"{name}: {problem}" for problem in outcome.problems]
        progress("\n".join([str(rows[-1]), *outcome.problems[:20]]))
    print_machine("torch")
    print_table(["model", *_COUNTS, "warm", "growth", "slowest notice", "time", "problems"], rows)
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
