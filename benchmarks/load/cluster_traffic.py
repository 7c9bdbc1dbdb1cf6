"""The cluster benchmark's measures of traffic: one link, each hop, and the API process that joins them."""

import asyncio
import base64
import contextlib
import json
import pickle
import queue
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil

from antiphon.executor import process
from antiphon.executor.client import WorkerClient
from antiphon.executor.on_ray.cluster import Cluster
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.events import AudioDelta
from antiphon.protocol.parts import Audio, Message
from antiphon.protocol.requests import ChatRequest
from antiphon.protocol.sampling import SamplingParams
from benchmarks.harness.caller import call
from benchmarks.harness.report import print_table
from benchmarks.harness.server import serve
from benchmarks.inputs.audio import RATE, SPEECH_RATE, to_wav

# A turn is a question of three seconds, and an answer of ten at three tokens a second.
_QUESTION = np.random.default_rng(0).normal(0, 0.1, 3 * RATE).astype(np.float32)
_TEXT = {"max_tokens": 30, "ignore_eos": True}
_FRAMES = {"min_tokens": 125, "max_tokens": 125}
_AT_ONCE, _LISTENING_SECONDS = 16, 4
_ECHO = """
import pickle, sys
while True:
    pickle.dump([pickle.load(sys.stdin.buffer)], sys.stdout.buffer, protocol=5)
    sys.stdout.flush()
"""


def link() -> None:
    process.COMMAND = [sys.executable, "-c", _ECHO]
    config, heard, rows = EngineConfig(device="cpu"), queue.SimpleQueue[Any](), []

    def seconds(send: Callable[[object], None], message: object) -> float:
        time.sleep(0.01)
        start = time.perf_counter()
        send(message)
        heard.get()
        return time.perf_counter() - start

    with contextlib.closing(Cluster([config])) as cluster:
        launches = {"A pipe": partial(process.WorkerProcess, config), "Ray": partial(cluster.launch, 0)}
        for name, launch in launches.items():
            worker = launch(heard.put)
            heard.get()
            before = time.process_time()
            trips = [seconds(worker.send, number) for number in range(300)]
            used, large = (time.process_time() - before) / len(trips), bytes(300_000_000)
            rate = 2 * len(large) / statistics.median(seconds(worker.send, large) for _ in range(3))
            rows.append(
                [name, f"{1e3 * statistics.median(trips):.2f}", f"{1e3 * used:.2f}", f"{rate / 1e6:.0f}"]
            )
            worker.stop()
            heard.get()
    print_table(["Link", "Round trip, ms", "Its processor time in the API process, ms", "300 MB, MB/s"], rows)


def hops(model: Path) -> None:
    """Counted where the router meets each worker, so they are the same on any transport."""
    kinds: defaultdict[tuple[int, str], Counter[str]] = defaultdict(Counter)
    sizes: Counter[tuple[int, str]] = Counter()

    def counted(hop: tuple[int, str], onward: Callable[[Any], None], message: Any) -> None:
        kinds[hop].update(type(each).__name__ for each in (message if hop[1] == "from" else [message]))
        sizes[hop] += len(pickle.dumps(message, protocol=5))
        onward(message)

    async def speech_seconds() -> float:
        request = ChatRequest(
            messages=(Message("user", (Audio(_QUESTION),)),),
            voice=client.info.voices[0],
            sampling=SamplingParams(**_TEXT),
            later_stages=(SamplingParams(**_FRAMES),),
        )
        return sum([len(x.samples) / x.rate async for x in client.run(request) if isinstance(x, AudioDelta)])

    apart = EngineConfig(str(model), device="cpu", devices={stage: (stage,) for stage in range(3)})
    with contextlib.closing(WorkerClient(apart)) as client:
        client.ready.result()
        for stage, replica in enumerate(client._replicas):
            replica.line.send = partial(counted, (stage, "to"), replica.line.send)
            replica.on_messages = partial(counted, (stage, "from"), replica.on_messages)
        seconds = asyncio.run(speech_seconds())
    rows = [
        [
            f"{way} stage {stage}",
            f"{each.total() / seconds:.1f}",
            f"{sizes[stage, way] / seconds:,.0f}",
            dict(each),
        ]
        for (stage, way), each in sorted(kinds.items())
    ]
    print_table(["For each second of speech", "Messages", "Bytes", f"In all {seconds:.1f} s"], rows)


async def _speak(url: str) -> tuple[float, int]:
    """Seconds of speech, and the bytes that brought them."""
    question = {"data": base64.b64encode(to_wav(_QUESTION)).decode(), "format": "wav"}
    body = {
        "messages": [{"role": "user", "content": [{"type": "input_audio", "input_audio": question}]}],
        "modalities": ["text", "audio"],
        "audio": {"voice": "alloy", "format": "pcm16"},
        "stream": True,
        "sampling_params_list": [_TEXT, _FRAMES],
    }
    async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:
        replies = await asyncio.gather(
            *(client.post("/v1/chat/completions", json=body) for _ in range(_AT_ONCE))
        )
    lines = [line for reply in replies for line in reply.raise_for_status().text.splitlines() if "{" in line]
    deltas = (choice["delta"] for line in lines for choice in json.loads(line[len("data: ") :])["choices"])
    pcm_bytes = sum(len(base64.b64decode((delta.get("audio") or {}).get("data", ""))) for delta in deltas)
    return pcm_bytes / 2 / SPEECH_RATE, sum(len(reply.content) for reply in replies)


async def _listen(url: str, used: Callable[[], float]) -> float:
    """Processor time for each second of a live conversation's microphone."""
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(_AT_ONCE):
            await stack.enter_async_context(call(url, "", 1))
        await asyncio.sleep(1)
        before = used()
        await asyncio.sleep(_LISTENING_SECONDS)
        return (used() - before) / _AT_ONCE / _LISTENING_SECONDS


def api(model: Path) -> None:
    rows, flags = [], ["--device", "cpu", "--disable-uvicorn-access-log", "--min-concurrent-requests", "64"]
    flags += ["--stage-overrides", json.dumps({stage: {"devices": str(stage)} for stage in range(3)})]
    for backend in "mp", "ray":
        with serve(str(model), *flags, "--distributed-executor-backend", backend) as server:

            def used(pid: int = server.process.pid) -> float:
                return sum(psutil.Process(pid).cpu_times()[:2])

            asyncio.run(_speak(server.url))
            before, (seconds, size) = used(), asyncio.run(_speak(server.url))
            speaking, listening = (used() - before) / seconds, asyncio.run(_listen(server.url, used))
        rows.append([backend, f"{1e3 * speaking:.2f}", f"{1e3 * listening:.2f}", f"{size / seconds:,.0f}"])
    print_table(
        ["API process", "ms a second of speech", "ms a second heard", "Bytes out a second of speech"], rows
    )
