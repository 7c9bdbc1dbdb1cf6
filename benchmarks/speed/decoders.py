"""Vocoders and the VAE at full size, on random weights: the CPU's kernels and plain torch, in turns."""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # As in a worker

import torch
from torch import Tensor

from antiphon.kernels.cpu.backend import CpuBackend
from antiphon.kernels.ops import Backend
from antiphon.kernels.reference import TorchBackend
from antiphon.loader.configs import full_config
from antiphon.loader.dummy import RandomTensors
from antiphon.models.bagel import vae, weights
from antiphon.models.minicpm_o.flow import MelFlow
from antiphon.models.minicpm_o.hift import Hift
from antiphon.models.minicpm_o.shapes import token2wav_shapes
from antiphon.models.minicpm_o.streams import Past
from antiphon.models.qwen3_omni.vocoder import Vocoder
from antiphon.nn.checkpoint import Checkpoint
from benchmarks.gpu.enlarged import FLOW
from benchmarks.harness.report import print_machine, print_table, progress

Work = dict[str, Callable[[], object]]
_VOICE_FRAMES = 200  # Four seconds


class _Float32(RandomTensors):
    """As Token2wav and the VAE were published."""

    def read(self, name: str) -> Tensor:
        return super().read(name).float()


def qwen3_omni(backend: Backend, source: Path) -> Work:
    config = full_config(json.loads((source / "full-size-config.json").read_bytes()))
    vocoder = Vocoder(
        Checkpoint(RandomTensors(config, backend), backend) / "code2wav", config.code2wav_config
    )
    frames = torch.randint(2048, (25, 16)).tolist()
    [(state, _)] = vocoder([(vocoder.begin(), frames[:4])])
    return {
        "Qwen3-Omni's vocoder, its first 0.32 s": partial(vocoder, [(vocoder.begin(), frames[:4])]),
        "Qwen3-Omni's vocoder, 2 s": partial(vocoder, [(state, frames)]),
    }


def token2wav(backend: Backend, _: Path) -> Work:
    root = Checkpoint(_Float32(FLOW, backend, token2wav_shapes), backend)
    flow, hift, speaker, mel = MelFlow(root, 0.7), Hift(root), torch.randn(1, 192), torch.randn(1, 80, 58)

    def advance(memories: list, codes: int, start: int) -> list:
        past = Past(memories, _VOICE_FRAMES, goes_on=True)
        flow(torch.arange(codes + 3)[None], speaker, torch.zeros(0, 80), past, start, is_last=False)
        return past.new

    return {
        "Token2wav's flow, 1 s": partial(advance, advance([{}], _VOICE_FRAMES // 2, 0), 25, _VOICE_FRAMES),
        "Token2wav's HiFT, 1 s": lambda: hift.filter(mel, hift.source(mel, [0])),
    }


def bagel(backend: Backend, _: Path) -> Work:
    root = Checkpoint(_Float32(weights.VAE_WIDTHS, backend, weights._vae_shapes), backend)
    run = partial(partial, reduce, lambda x, stage: stage(x))
    return {
        "BAGEL's VAE, decoding 256×256": run(vae._half(root / "decoder", "up"), torch.randn(1, 16, 32, 32)),
        "BAGEL's VAE, encoding it": run(vae._half(root / "encoder", "down"), torch.randn(1, 3, 256, 256)),
    }


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=Path("../shared/models/qwen3-omni"))
    parser.add_argument("--rounds", type=int, default=3)
    args, rows = parser.parse_args(), []
    backends = (
        CpuBackend(torch.get_num_threads()).unquantised(),
        TorchBackend(torch.device("cpu"), torch.float32),
    )
    for load in (qwen3_omni, token2wav, bagel):
        sides = [load(backend, args.source) for backend in backends]
        for name in sides[0]:
            rounds = [[seconds(side[name]) for side in sides] for _ in range(args.rounds)]
            ours, plain = map(statistics.median, zip(*rounds, strict=True))
            rows.append([name, f"{ours:.2f} s", f"{plain:.2f} s", f"{plain / ours:.2f}×"])
            progress(": ".join(rows[-1]))
        del sides
    print_table(["Work", "Kernels", "Plain torch", "Ratio"], rows)
    print_machine("antiphon", "torch")


if __name__ == "__main__":
    main()
