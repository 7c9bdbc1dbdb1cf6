"""`antiphon bench`."""

import asyncio
import itertools
import json
import math
import secrets
import time
from argparse import Namespace
from typing import Any

from antiphon.bench import workloads
from antiphon.bench.load import Traffic, apply
from antiphon.bench.metrics import METRICS, Measured, measure, summarise
from antiphon.bench.plot import latency_plot
from antiphon.bench.questions import Questions
from antiphon.bench.realtime import realtime
from antiphon.check.output import new_folder, run_printably, say
from antiphon.check.replies import connect, first_model, noting_failure
from antiphon.media.audio import decode_audio
from antiphon.protocol.errors import AntiphonError, InvalidRequest
from antiphon.protocol.limits import Limits

_CHATS = ("text", "audio", "vision")
_ERRORS_SHOWN = 3


def _check(flags: Namespace) -> None:
    if flags.output.exists() and not flags.output.is_dir():
        raise InvalidRequest(f"{flags.output} is not a folder.")
    if flags.workload == "transcription" and not flags.audio:
        raise InvalidRequest("--workload transcription needs a recording: give --audio FILE.")
    if flags.audio and flags.workload in ("speech", "image"):
        raise InvalidRequest(f"--workload {flags.workload} has no use for --audio.")
    if flags.ignore_eos and flags.workload not in _CHATS:
        raise InvalidRequest(f"--ignore-eos is only for --workload {', '.join(_CHATS)}.")


def _print(load: Traffic, result: dict[str, Any], kinds: list[str]) -> None:
    say(f"{load}: {result['completed']} completed, {result['failed']} failed")
    for name, value in result.items():
        if name == "duration" or name.endswith(("throughput", "ok_rate")):
            say(f"  {name:<26}{value:>11,.2f}")
    if result["completed"]:
        say(" " * 28 + "".join(f"{kind:>11}" for kind in kinds))
    for name in METRICS:
        if f"mean_{name}" in result:
            say(f"  {name:<26}" + "".join(f"{result[f'{kind}_{name}']:>11,.2f}" for kind in kinds))
    for error, count in itertools.islice(result["errors"].items(), _ERRORS_SHOWN):
        say(f"  {count} failed: {error}")


async def _run(flags: Namespace) -> None:
    _check(flags)
    recording = flags.audio and decode_audio(flags.audio.read_bytes(), Limits().max_audio_seconds).samples
    seed = secrets.randbits(31) if flags.seed is None else flags.seed
    questions = Questions(flags.random_input_len, recording, seed)
    send: workloads.Workload = (
        realtime if flags.workload == "realtime" else getattr(workloads, flags.workload)
    )
    concurrencies = flags.max_concurrency or [None if flags.request_rate else 1]
    loads = [Traffic(*each) for each in itertools.product(concurrencies, flags.request_rate or [None])]
    kinds = ["mean", "median", *(f"p{share:g}" for share in flags.metric_percentiles)]
    extra = ({"ignore_eos": True} if flags.ignore_eos else {}) | flags.extra_body

    async with connect(flags.base_url, flags.api_key) as client:
        model = flags.model or await first_model(client)
        target = workloads.Target(
            client, model, flags.voice, flags.random_output_len, flags.image_size, extra
        )

        async def request() -> Measured:
            reply = workloads.TimedReply()
            async with noting_failure(reply, flags.timeout):
                await send(target, await asyncio.to_thread(questions.make), reply)
            reply.ended = reply.ended or time.monotonic()
            return measure(reply)

        say(title := f"{model}: {flags.workload} work at {client.base_url.copy_with(userinfo=b'')}")
        for _ in range(flags.num_warmups):
            if error := (await request()).error:
                raise AntiphonError(f"The first request failed: {error}")
        folder = new_folder(flags.output)
        runs: list[dict[str, Any]] = []
        facts = {"date": time.strftime("%Y%m%d-%H%M%S"), "model_id": model, "workload": flags.workload}
        facts |= {name: getattr(flags, name) for name in ("random_input_len", "random_output_len")}
        for load in loads:
            count = flags.num_prompts or max(16, 4 * (load.concurrency or 0))
            result = summarise(*await apply(load, count, seed, request), flags.metric_percentiles)
            _print(load, result, kinds)
            rate = load.rate if load.rate and math.isfinite(load.rate) else "inf"
            settings = {
                "seed": seed,
                "num_prompts": count,
                "request_rate": rate,
                "max_concurrency": load.concurrency,
            }
            runs.append(facts | settings | result)
            # After every run, so that a sweep that is interrupted keeps what it has.
            (folder / "results.json").write_text(json.dumps(runs, indent=2) + "\n")
            plot = latency_plot(title, [str(each) for each in loads[: len(runs)]], runs, kinds[-1])
            (folder / "latency.svg").write_text(plot, "utf-8")
    say(f"Saved results.json and latency.svg in {folder}")
    if failed := sum(run["failed"] for run in runs):
        raise AntiphonError(f"{failed} of {sum(run['num_prompts'] for run in runs)} requests failed.")


def bench(flags: Namespace) -> None:
    run_printably(_run(flags))
