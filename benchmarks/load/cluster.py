"""What Ray costs, what a second replica gives, and what a second of speech puts on each hop."""

import argparse
import contextlib
import os
import statistics
from functools import partial
from pathlib import Path

import psutil

from benchmarks.harness.report import print_machine, print_table
from benchmarks.harness.server import Server, connect, serve
from benchmarks.load import cluster_traffic
from benchmarks.speed.speech_rows import spoken_question
from benchmarks.speed.text_rows import MODEL, distinct_prompts
from benchmarks.speed.timed_requests import TimedRequests
from benchmarks.speed.turns import take_turns

QUIET, RAY = ("--disable-uvicorn-access-log",), ("--distributed-executor-backend", "ray")
_REQUESTS, _BATCH, _PROMPT_TOKENS, _NEW_TOKENS = 32, 8, 16, 48


def _spread(values: list[float]) -> str:
    return f"{statistics.median(values):,.0f} ({min(values):,.0f}-{max(values):,.0f})"


def first_audio(rounds: int) -> None:
    questions = [spoken_question(number) for number in range(rounds + 1)]
    with (
        serve(*QUIET) as plain,
        serve(*QUIET, *RAY) as on_ray,
        connect(plain.url) as one,
        connect(on_ray.url) as other,
    ):
        timings = take_turns(*(TimedRequests(each).seconds_to_speech for each in (one, other)), questions)
    added = statistics.median(ray / pipe for pipe, ray in zip(*timings, strict=True)) - 1
    cells = [_spread([1000 * seconds for seconds in side]) for side in timings]
    print_table(["First audio, ms: a process", "Ray", "Added, by pairs"], [[*cells, f"{added:+.1%}"]])


def _pin(process: psutil.Process, cores: list[int]) -> None:
    for thread in process.threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


def _pinned(server: Server, cores: list[int]) -> list[psutil.Process]:
    """A core for each worker, which are returned. The API process and Ray have those cores, and no other."""
    members = [api := psutil.Process(server.process.pid), *api.children(recursive=True)]
    workers = [member for member in members if "antiphon.worker" in member.cmdline()]
    for member in members:
        _pin(member, [cores[workers.index(member)]] if member in workers else cores)
    return workers


def replicas(rounds: int) -> None:
    """Both sides get the same requests, and fill batches of the same size."""
    os.environ["OMP_NUM_THREADS"] = "1"
    cores, prompts = psutil.Process().cpu_affinity()[:2], list(distinct_prompts(_PROMPT_TOKENS))[:_REQUESTS]
    flags = MODEL, *QUIET, *RAY, "--device", "cpu", "--max-num-seqs", str(_BATCH)

    used: dict[int, list[float]] = {1: [], 2: []}

    def seconds(requests: TimedRequests, workers: list[psutil.Process], count: int) -> float:
        _pin(psutil.Process(), cores[: len(workers)])
        before = sum(sum(each.cpu_times()[:2]) for each in workers)
        elapsed = requests.seconds(prompts[:count], _NEW_TOKENS)
        used[len(workers)].append(sum(sum(each.cpu_times()[:2]) for each in workers) - before)
        return elapsed

    with contextlib.ExitStack() as stack:
        sides = []
        for count in 1, 2:
            server = stack.enter_context(serve(*flags, "--num-replicas", str(count)))
            requests = TimedRequests(stack.enter_context(connect(server.url)))
            sides.append(partial(seconds, requests, _pinned(server, cores[:count])))
        timings = take_turns(*sides, [(2,), *[(_REQUESTS,)] * rounds])
    ratio = statistics.median(one / two for one, two in zip(*timings, strict=True))
    cells = [_spread([_REQUESTS * _NEW_TOKENS / each for each in side]) for side in timings]
    # The same work costs more processor time where the cores contend for memory.
    costs = " and ".join(f"{statistics.median(each[1:]):.1f}" for each in used.values())
    header = ["Tokens/s: one replica", "Two", "Ratio, by pairs", "Workers' processor seconds a round"]
    print_table(header, [[*cells, f"{ratio:.2f}×", costs]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["first-audio", "replicas", "link", "hops", "api"])
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--model", type=Path, default="../shared/models/qwen3-omni/tiny", help="hops and api")
    flags = parser.parse_args()
    print_machine("torch", "ray")
    {
        "first-audio": partial(first_audio, flags.rounds),
        "replicas": partial(replicas, flags.rounds),
        "link": cluster_traffic.link,
        "hops": partial(cluster_traffic.hops, flags.model),
        "api": partial(cluster_traffic.api, flags.model),
    }[flags.part]()


if __name__ == "__main__":
    main()
