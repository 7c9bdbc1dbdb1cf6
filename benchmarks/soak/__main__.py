"""Soaks each family of models in turn, on a server of its own on loopback. docs/production.md explains.

python -m benchmarks.soak [--requests 10000] [--models qwen3-omni bagel ...]
"""

import argparse
import asyncio
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.report import print_machine, print_table, progress
from benchmarks.server import serve
from benchmarks.soak.run import Plan, Soak

# A small cache, so that the warm-up fills it and requests are preempted
SMALL = "--max-model-len 2048 --kv-cache-memory-bytes 12000000"
# Each with its share of the requests
MODELS = {
    "qwen3-omni": (5, f"{{}}/qwen3-omni/tiny {SMALL}"),
    "minicpm-o": (4, f"{{}}/minicpm-o/tiny {SMALL}"),
    "bagel": (5, f"{{}}/bagel/tiny {SMALL}"),
    "cascade": (
        5,
        f"{{}}/qwen3-think/tiny --asr-model openai/whisper-tiny --tts-voice en_US-ljspeech-medium {SMALL}",
    ),
    "smolvlm": (
        1,
        "HuggingFaceTB/SmolVLM-500M-Instruct --max-model-len 2048 --kv-cache-memory-bytes 100000000",
    ),
}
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
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--kills", type=int, default=4, help="for each model")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shared", type=Path, default=Path("../shared"), help="tiny checkpoints and media")
    flags = parser.parse_args()
    rows, problems, shares = [], [], sum(MODELS[name][0] for name in flags.models)
    for name in flags.models:
        share, line = MODELS[name]
        plan = Plan(-(-flags.requests * share // shares), flags.kills, flags.clients, seed=flags.seed)
        arguments, began = [word.format(flags.shared / "models") for word in line.split()], time.monotonic()
        with (
            tempfile.TemporaryDirectory() as voices,
            serve(*arguments, "--voices-dir", voices, "--disable-uvicorn-access-log") as server,
        ):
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
