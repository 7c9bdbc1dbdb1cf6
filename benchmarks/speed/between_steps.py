"""What lies between a CPU's decode steps: all of the worker's time that is not spent in the kernels."""

import argparse
import asyncio
import os
import statistics
import time
import uuid
from itertools import pairwise
from unittest.mock import patch

from antiphon.executor.messages import Ended, Submit, write_message
from antiphon.kernels.llvm.machine import Machine
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.requests import CompletionRequest
from antiphon.protocol.sampling import SamplingParams
from antiphon.worker.host import Host
from antiphon.worker.loading import load_model
from benchmarks.harness.report import print_machine, print_table

_TOKENS = 40  # Fewer than a worker sends unread
_STYLES = {"greedy": {"temperature": 0}, "top-p": {"temperature": 0.8, "top_p": 0.9}}


async def measure(config: EngineConfig) -> None:
    engine = (loaded := load_model(config)).engine
    loaded.model.llm._guesses = False
    ended, run, in_kernels = asyncio.Queue(), Machine.run, 0.0
    marks: list[tuple[float, float]] = []  # At each step's events: the time, and the kernels' share of it

    def timed(*arguments: object) -> None:
        nonlocal in_kernels
        start = time.perf_counter()
        run(*arguments)
        in_kernels += time.perf_counter() - start

    def send(messages: list[object]) -> None:
        write_message(pipe, messages)
        marks.append((time.perf_counter(), in_kernels))
        for message in messages:
            if isinstance(message, Ended):
                ended.put_nowait(message)

    host, computing, rows = Host(loaded, send), asyncio.create_task(engine.run()), []
    with open(os.devnull, "wb") as pipe, patch.object(Machine, "run", timed):
        for streams, style in ((streams, style) for streams in (1, 8) for style in _STYLES):
            marks.clear()
            for index in range(streams):
                sampling = SamplingParams(**_STYLES[style], seed=index, max_tokens=_TOKENS, ignore_eos=True)
                request = CompletionRequest(
                    prompt="Once upon", sampling=sampling, cache_salt=uuid.uuid4().hex
                )
                host.receive(Submit.of(index, request))
            for _ in range(streams):
                if error := (await ended.get()).error:
                    raise error
            steps = [(after[0] - before[0], after[1] - before[1]) for before, after in pairwise(marks)]
            whole = statistics.median(whole for whole, inside in steps if inside)
            between = statistics.median(whole - inside for whole, inside in steps if inside)
            figures = f"{1000 * whole:.1f} ms", f"{1000 * between:.2f} ms", f"{between / whole:.1%}"
            rows.append([f"{streams}, {style}", *figures])
    computing.cancel()
    print_table(["Streams", "A step", "Outside the kernels", "Share"], rows)
    print_machine("antiphon")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    asyncio.run(measure(EngineConfig(parser.parse_args().model, device="cpu", quantization="int8")))


if __name__ == "__main__":
    main()
