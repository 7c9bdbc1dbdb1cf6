"""BAGEL: its goldens in one batch, and the share of the card's matmul rate that drawing reaches."""

import asyncio
import json
import time
from typing import Any

from antiphon.models.bagel.flow import NEW_PICTURE
from antiphon.models.bagel.vae import STRIDE
from antiphon.protocol.config import EngineConfig
from benchmarks.gpu.driver import Reply, ask, running
from benchmarks.gpu.full_size import refusing_nan, serving
from benchmarks.gpu.machine import MATMUL_RATE
from benchmarks.gpu.trial import Trial
from benchmarks.inputs.bagel_cases import Case, Cases, picture_request


def _holds(cases: Cases, case: Case, reply: Reply) -> bool:
    is_drawn = "image" not in case or cases.pixel_error(case, reply.pictures[0]) <= 2
    return is_drawn and (reply.prompt, reply.tokens) == (case["prompt"]["ids"], case.get("output_ids", []))


async def check(trial: Trial) -> None:
    cases = Cases(trial.data)
    chosen = [*cases.all.values()][:: trial.sized(1, len(cases.all) - 1)]
    async with running(EngineConfig(str(cases.tiny), dtype="float32", device=trial.device)) as model:
        replies = await asyncio.gather(*(ask(model, cases.request(case)) for case in chosen))
    for case, reply in zip(chosen, replies, strict=True):
        trial.check(case["id"], _holds(cases, case, reply))


def _operations(decoder: dict[str, Any], side: int) -> float:
    """Of the decoder's matmuls and attention over the noise, with the default steps and guidance."""
    width, rows = decoder["hidden_size"], (side // STRIDE) ** 2 + 2
    keys = width // decoder["num_attention_heads"] * decoder["num_key_value_heads"]
    layer = 2 * rows * width * (2 * width + 2 * keys + 3 * decoder["intermediate_size"] + 2 * rows)
    return (
        layer
        * decoder["num_hidden_layers"]
        * sum(1 + NEW_PICTURE.is_guided(t) for t in NEW_PICTURE.times()[:-1])
    )


async def time_picture(trial: Trial) -> None:
    cases, side = Cases(trial.data), trial.sized(1024, 32)
    published = cases.write_config(trial.scratch)
    decoder = trial.sized(published, json.loads((cases.tiny / "llm_config.json").read_bytes()))
    # Random weights always have the published VAE, which is slow on a CPU.
    flags = trial.sized({"model": str(trial.scratch)}, {"model": str(cases.tiny), "load_format": "auto"})
    async with serving(trial, **flags) as model:
        with refusing_nan(trial, "A picture"):
            reply = await ask(model, picture_request("A hen", height=side, width=side, num_inference_steps=4))
        [pixels] = reply.pictures
        trial.check("A picture is not blank, as one of NaN would be", pixels.min() < pixels.max())
        start = time.perf_counter()
        await ask(model, picture_request("A fox", height=side, width=side))
        seconds = time.perf_counter() - start
        trial.figure(f"A picture of {side}×{side} in 50 steps", seconds, "s", "9 s")
        share = _operations(decoder, side) / 1e12 / seconds / trial.measured("machine", MATMUL_RATE)
        trial.figure("Its share of the matmul rate", 100 * share, "%", "75%")
