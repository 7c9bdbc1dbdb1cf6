"""Checks the kernels and the omni models' goldens on a GPU, and times their full sizes on random weights."""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu import bagel, goldens, minicpm, speed
from benchmarks.omni_peer import copy_tokenizer, real_settings

PARTS = ("kernels", "goldens", "speed", "minicpm-goldens", "minicpm-speed", "bagel-goldens", "bagel-speed")


def _apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a process of its own, which gives the card back when it ends. Two copies of the model do not fit."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _kernels_hold() -> bool:
    tests = ["tests/gpu/running.py", "tests/models/test_devices.py", "-k", "not golden and not encoders"]
    return subprocess.run([sys.executable, "-m", "pytest", "-q", *tests]).returncode == 0


def _time(flags: argparse.Namespace) -> None:
    tiny = json.loads((flags.source / "tiny/config.json").read_bytes())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(
            json.dumps(tiny if flags.tiny else real_settings(flags.source, {}))
        )
        copy_tokenizer(flags.source, folder)
        speed.report(folder, flags.device, flags.seconds, flags.rounds, _apart)
    print(
        torch.cuda.get_device_name(flags.device) if flags.device != "cpu" else "CPU",
        "torch",
        torch.__version__,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=Path("../shared/models/qwen3-omni"))
    parser.add_argument("--minicpm-source", type=Path, default=Path("../shared/models/minicpm-o"))
    parser.add_argument("--bagel-source", type=Path, default=Path("../shared/models/bagel"))
    parser.add_argument("--pack", type=Path, metavar="FOLDER", help="only make a --source that needs no PyAV")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="time the tiny configuration, to try this script")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    if flags.pack:
        return goldens.pack(flags.source, flags.pack)
    if flags.device != "cpu" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU.")
    held = ["kernels" not in flags.only or _kernels_hold()]
    held.append("goldens" not in flags.only or _apart(goldens.check, flags.source, flags.device))
    if "speed" in flags.only:
        _time(flags)
    if "minicpm-goldens" in flags.only:
        held.append(_apart(minicpm.check, flags.minicpm_source, flags.device))
    if "minicpm-speed" in flags.only:
        _apart(minicpm.time_units, flags.minicpm_source, flags.device, flags.tiny, round(flags.seconds))
    if "bagel-goldens" in flags.only:
        held.append(_apart(bagel.check, flags.bagel_source, flags.device))
    if "bagel-speed" in flags.only:
        _apart(bagel.time_picture, flags.bagel_source, flags.device, flags.tiny)
    sys.exit(not all(held))


if __name__ == "__main__":
    main()
