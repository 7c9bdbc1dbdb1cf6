"""BAGEL on a CPU: how long text waits while a picture is drawn, and what the step cache costs and gains."""

import argparse
import asyncio
import itertools
import statistics
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import numpy as np

from antiphon.executor.client import WorkerClient
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.events import Drawn, Progress, TextDelta
from antiphon.protocol.parts import Message, Pixels
from antiphon.protocol.requests import ChatRequest
from antiphon.protocol.sampling import SamplingParams
from benchmarks.harness.report import print_machine, print_table
from benchmarks.inputs.bagel_cases import Cases, picture_request

# 1.05 billion in the two sets of layers, beside the published vision encoder and VAE
_DECODER = {"hidden_size": 1536, "intermediate_size": 5120, "num_hidden_layers": 18, "vocab_size": 32768}
_HEADS = {"num_attention_heads": 12, "num_key_value_heads": 2}
_SUBJECTS = ("A red fox in snow", "An owl on a bridge", "A boat near a tower")


@asynccontextmanager
async def _worker(config: EngineConfig) -> AsyncIterator[WorkerClient]:
    worker = WorkerClient(config)
    try:
        await asyncio.wrap_future(worker.ready)
        yield worker
    finally:
        worker.close()


async def _draw(worker: WorkerClient, request: ChatRequest) -> tuple[Pixels, float, list[float]]:
    """The picture, its seconds, and those of each step after the first."""
    start, ends = time.perf_counter(), []
    async for event in worker.run(request):
        if isinstance(event, Progress):
            ends.append(time.perf_counter())
        elif isinstance(event, Drawn):
            pixels = event.pixels
    return pixels, time.perf_counter() - start, np.diff(ends).tolist()


async def _waits(worker: WorkerClient, index: int) -> list[float]:
    """For each token of a new chat, the first included."""
    sampling = SamplingParams(min_tokens=24, max_tokens=24)
    request = ChatRequest(
        messages=(Message("user", ("Where is the cat?",)),), sampling=sampling, cache_salt=str(index)
    )
    start = time.perf_counter()
    arrivals = [time.perf_counter() async for event in worker.run(request) if isinstance(event, TextDelta)]
    return np.diff([start, *arrivals]).tolist()


async def _waiting(cases: Cases, side: int, steps: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        cases.write_config(Path(name), **_DECODER, **_HEADS)
        request = picture_request(
            _SUBJECTS[0], height=side, width=side, num_inference_steps=steps, cfg_interval=(0, 1)
        )
        async with _worker(EngineConfig(name, device="cpu", load_format="dummy")) as worker:
            _, alone, step_seconds = await _draw(worker, request)
            step, chats = statistics.median(step_seconds), []
            drawing = asyncio.create_task(_draw(worker, request))
            for index in itertools.count():
                await asyncio.sleep(step * (0.1 + index % 3 * 0.4))  # To arrive early and late in a step
                if drawing.done():
                    break
                chats.append(await _waits(worker, index))
            _, shared, _ = await drawing
    first, later = max(waits[0] for waits in chats), max(max(waits[1:]) for waits in chats)
    rows = [
        ["A denoising step, alone", step],
        [f"Longest wait for a first token, of {len(chats)} chats", first],
        ["Longest wait for a later token", later],
        ["Median wait", statistics.median(wait for waits in chats for wait in waits)],
        ["The picture, alone", alone],
        ["The picture, beside the chats", shared],
    ]
    print_table(
        [f"{side}×{side}", "Seconds", "Steps"], ([name, f"{s:.2f}", f"{s / step:.2f}"] for name, s in rows)
    )


async def _step_cache(model: str) -> None:
    drifts = (0.0, 0.05, 0.1, 0.2)
    seconds, errors = dict.fromkeys(drifts, 0.0), {drift: list[float]() for drift in drifts}
    async with _worker(EngineConfig(model)) as worker:
        for (seed, subject), drift in itertools.product(enumerate(_SUBJECTS), drifts):
            pixels, taken, _ = await _draw(worker, picture_request(subject, seed, step_cache=drift))
            if not drift:
                exact = pixels.astype(int)
            seconds[drift] += taken
            errors[drift].append(float(np.abs(exact - pixels).mean()))
    print_table(
        ["--step-cache", "Speed", "Mean error, of 255 levels"],
        (
            [drift, f"{seconds[0] / seconds[drift]:.2f}×", f"{statistics.mean(errors[drift]):.2f}"]
            for drift in drifts[1:]
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("waiting", "step-cache"))
    parser.add_argument("--source", type=Path, default=Path("../shared/models/bagel"))
    parser.add_argument("--model", help="for step-cache; by default the source's tiny checkpoint")
    parser.add_argument("--side", type=int, default=256)
    parser.add_argument("--steps", type=int, default=9)
    flags = parser.parse_args()
    if flags.part == "waiting":
        asyncio.run(_waiting(Cases(flags.source), flags.side, flags.steps))
    else:
        asyncio.run(_step_cache(flags.model or str(flags.source / "tiny")))
    print_machine("torch")


if __name__ == "__main__":
    main()
