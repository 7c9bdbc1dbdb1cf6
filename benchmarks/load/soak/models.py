"""A server for each family of models, on loopback."""

import argparse
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness.server import Server, serve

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


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shared", type=Path, default=Path("../shared"), help="tiny checkpoints and media")


@contextlib.contextmanager
def serve_model(name: str, shared: Path, *flags: str) -> Iterator[Server]:
    line = [word.format(shared / "models") for word in MODELS[name][1].split()]
    line.append("--disable-uvicorn-access-log")
    with tempfile.TemporaryDirectory() as voices, serve(*line, "--voices-dir", voices, *flags) as server:
        yield server
