"""The flags of `antiphon bench`. Where vLLM's benchmark has the same one, so is its name."""

import json
import re
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path
from typing import Any

from antiphon.cli.flags.check import add_server_flags
from antiphon.cli.flags.model import positive

WORKLOADS = ("text", "audio", "vision", "speech", "transcription", "image", "realtime")


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text} is not a whole number")
    return int(text)


def positive_number(text: str) -> float:
    if not float(text) > 0:
        raise ArgumentTypeError(f"{text} is not above 0")
    return float(text)


def percentiles(text: str) -> list[float]:
    shares = sorted({float(share) for share in text.split(",")})
    if not all(0 <= share <= 100 for share in shares):
        raise ArgumentTypeError("percentiles go from 0 to 100")
    return shares


def size(text: str) -> tuple[int, int]:
    if not (sides := re.fullmatch(r"([1-9]\d{0,3})x([1-9]\d{0,3})", text)):
        raise ArgumentTypeError(f"{text} is not a size such as 512x512, with sides under 10000")
    return int(sides[1]), int(sides[2])


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(fields := json.loads(text), dict):
        raise ArgumentTypeError(f"{text} is not a JSON object")
    return fields


def add_flags(bench: ArgumentParser) -> None:
    add_server_flags(bench)
    work = bench.add_argument_group("work").add_argument
    work("--workload", choices=WORKLOADS, default="text", help="(%(default)s)")
    work("--audio", type=Path, metavar="FILE", help="a recording, to ask with or to transcribe")
    work("--random-input-len", type=positive, default=32, metavar="N", help="words asked (%(default)s)")
    work("--random-output-len", type=positive, default=64, metavar="N", help="most tokens (%(default)s)")
    work("--ignore-eos", action="store_true", help="have every chat answer run to that length")
    work("--image-size", type=size, default="512x512", metavar="WxH", help="shown or drawn (%(default)s)")
    work("--extra-body", type=json_object, default={}, metavar="JSON", help="more fields for each request")
    work("--seed", type=whole_number, metavar="N", help="repeats a run's questions and arrivals")
    load = bench.add_argument_group("load; several values make a run each").add_argument
    load("--max-concurrency", type=positive, nargs="+", metavar="N", help="(1, or no limit with a rate)")
    load("--request-rate", type=positive_number, nargs="+", metavar="R", help="random arrivals a second")
    load(
        "--num-prompts",
        type=positive,
        metavar="N",
        help="requests in a run (4 for each at once, and at least 16)",
    )
    load("--num-warmups", type=whole_number, default=1, metavar="N", help="untimed requests (%(default)s)")
    load("--timeout", type=positive_number, default=600, metavar="SECONDS", help="for each (%(default)s)")
    results = bench.add_argument_group("results").add_argument
    results("--metric-percentiles", type=percentiles, default="90,99", metavar="P,P", help="(%(default)s)")
    results("--output", type=Path, default="antiphon-bench", metavar="FOLDER", help="(%(default)s)")
