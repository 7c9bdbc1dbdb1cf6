"""BAGEL: its goldens in one batch, and the share of the card's matmul rate that drawing reaches."""

import asyncio
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from antiphon.models.bagel.flow import NEW_PICTURE
from antiphon.models.bagel.vae import STRIDE
from antiphon.types.config import EngineConfig
from benchmarks.bagel_cases import Case, Cases, picture_request
from benchmarks.gpu.driver import Reply, ask, running
from benchmarks.report import print_table


def _holds(cases: Cases, case: Case, reply: Reply) -> bool:
    is_drawn = "image" not in case or cases.pixel_error(case, reply.pictures[0]) <= 2
    return is_drawn and (reply.prompt, reply.tokens) == (case["prompt"]["ids"], case.get("output_ids", []))


async def _check(cases: Cases, device: str) -> bool:
    async with running(EngineConfig(str(cases.tiny), dtype="float32", device=device)) as model:
        replies = await asyncio.gather(*(ask(model, cases.request(case)) for case in cases.all.values()))
    held = {
        case["id"]: _holds(cases, case, reply)
        for case, reply in zip(cases.all.values(), replies, strict=True)
    }
    print_table(["Golden", "Batched"], ([name, "holds" if each else "wrong"] for name, each in held.items()))
    return all(held.values())


def check(source: Path, device: str) -> bool:
    return asyncio.run(_check(Cases(source), device))


def _matmul_rate(device: str, side: int) -> float:
    """Operations a second, kept up for long enough that the card's clock settles."""
    matrix = torch.randn(
        side, side, dtype=torch.float32 if device == "cpu" else torch.bfloat16, device=device
    )
    for count in (20, 1000):
        start = time.perf_counter()
        for _ in range(count):
            product = matrix @ matrix
        product[0, 0].item()
    return 2 * count * side**3 / (time.perf_counter() - start)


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


async def _picture_seconds(config: EngineConfig, side: int) -> float:
    async with running(config) as model:
        for steps in (2, None):  # The first may compile.
            start = time.perf_counter()
            await ask(model, picture_request("A fox", height=side, width=side, num_inference_steps=steps))
    return time.perf_counter() - start


def time_picture(source: Path, device: str, is_tiny: bool) -> None:
    cases, side = Cases(source), 64 if is_tiny else 1024
    with tempfile.TemporaryDirectory() as name:
        if is_tiny:
            config = EngineConfig(str(cases.tiny), device=device)
            decoder = json.loads((cases.tiny / "llm_config.json").read_bytes())
        else:
            config = EngineConfig(name, dtype="bfloat16", device=device, load_format="dummy")
            decoder = cases.write_config(Path(name))
        seconds = asyncio.run(_picture_seconds(config, side))
    rate = _matmul_rate(device, 128 if is_tiny else 8192)
    rows = [
        ["Seconds", f"{seconds:.1f}", "9"],
        [
            f"Share of the measured {rate / 1e12:.3g} TFLOP/s",
            f"{_operations(decoder, side) / seconds / rate:.0%}",
            "75%",
        ],
    ]
    print_table([f"{side}×{side} in 50 steps", "Measured", "Goal"], rows)
