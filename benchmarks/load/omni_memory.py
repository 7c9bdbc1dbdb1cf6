"""Qwen3-Omni at full size, with random weights and an int4 thinker: its memory, and how fast it speaks."""

import argparse
import base64
import json
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx

from antiphon.protocol.parts import OUTPUT_RATE
from benchmarks.harness.report import print_machine, print_table, progress
from benchmarks.harness.server import PeakMemory, connect, serve
from benchmarks.peers.omni import copy_tokenizer, real_settings, samples_for, spoken_body

TOKENS, FRAMES = 20, 63  # Five seconds, at an ordinary pace


def speak(client: httpx.Client, letter: int) -> tuple[float, float]:
    """The seconds to the first sound, and to the last."""
    body, arrivals, samples = spoken_body(letter, TOKENS, FRAMES) | {"stream": True}, [], 0
    start = time.perf_counter()
    with client.stream(
        "POST", "/v1/chat/completions", json=body | {"modalities": ["text", "audio"]}
    ) as response:
        events = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
        for choice in (choice for event in events for choice in event["choices"]):
            if data := (choice["delta"].get("audio") or {}).get("data"):
                arrivals.append(time.perf_counter() - start)
                samples += len(base64.b64decode(data)) // 2
    if samples != samples_for(FRAMES):
        raise RuntimeError(f"The server gave {samples} samples, not {samples_for(FRAMES)}.")
    progress(f"First audio after {arrivals[0]:.1f} s, and the last after {arrivals[-1]:.1f} s")
    return arrivals[0], arrivals[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=Path("../shared/models/qwen3-omni"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="use the tiny configuration, to try this script")
    args = parser.parse_args()
    letter, start = json.loads((args.source / "tiny/vocab.json").read_bytes())["a"], time.perf_counter()
    tiny = json.loads((args.source / "tiny/config.json").read_bytes())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(
            json.dumps(tiny if args.tiny else real_settings(args.source, {}))
        )
        copy_tokenizer(args.source, Path(folder))
        flags = "--load-format=dummy", "--quantization=int4", "--device=cpu", "--max-model-len=2048"
        with (
            serve(folder, *flags) as server,
            connect(server.url) as client,
            PeakMemory(server.process) as memory,
        ):
            ready = time.perf_counter() - start
            firsts, lasts = zip(*(speak(client, letter) for _ in range(args.rounds)), strict=True)
    worker = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    rows = [
        ["Ready after", f"{ready:.0f} s", ""],
        ["Resident while speaking, both processes", f"{memory.bytes / 2**30:.2f} GiB", "22 GiB"],
        ["The worker's peak, loading included", f"{worker / 2**30:.2f} GiB", "22 GiB"],
        ["First audio", f"{statistics.median(firsts):.2f} s", ""],
        ["Real-time factor", f"{statistics.median(lasts) * OUTPUT_RATE / samples_for(FRAMES):.2f}", "1.0"],
    ]
    print_table(["Qwen3-Omni, int4 thinker", "Measured", "Goal"], rows)
    print_machine("antiphon", "torch")


if __name__ == "__main__":
    main()
