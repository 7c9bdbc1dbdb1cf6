"""Parts of the GPU command with an error planted in the product. Run it with the data and an output file."""

import sys
from pathlib import Path
from unittest.mock import AsyncMock, patch

import torch

from antiphon.engine import draws
from antiphon.kernels.gpu import attention, backend, rowwise
from antiphon.nn.decoder import Decoder
from benchmarks.gpu import kernels, layers, networks, sampler, speed
from benchmarks.gpu.parts import MACHINE
from benchmarks.gpu.runner import Runner
from benchmarks.gpu.trial import Part


def spoil(owner, name, change):
    """For the rest of this process, which is the part's own."""
    right = getattr(owner, name)
    patch.object(owner, name, lambda *arguments: change(right(*arguments), *arguments)).start()
    networks.NETWORKS = networks.NETWORKS[:1]


def a_norm_a_little_large(trial):
    spoil(rowwise, "norm", lambda y, *_: y * 1.02)
    kernels.check(trial, "none")


def one_nan_from_the_experts(trial):
    spoil(backend, "mix_experts", lambda y, *_: y.put_(torch.tensor(-1), y.new_tensor(torch.nan)))
    kernels.check(trial, "int4")


def a_decode_that_attends_to_nothing(trial):
    spoil(attention, "attend", lambda y, x, step, *_: y * (step.tile_rows > 1))
    layers.check(trial)


async def a_device_that_draws_otherwise(trial):
    spoil(draws, "choose_on_device", lambda tokens, *_: tokens.flip(0))
    with patch.object(sampler, "_SETTINGS", {name: sampler._SETTINGS[name] for name in ("greedy", "top-p")}):
        await sampler.check(trial)


async def nan_that_no_sampler_meets(trial):
    spoil(Decoder, "forward", lambda y, *_: y.index_fill(0, torch.tensor(0), torch.nan) if len(y) > 8 else y)
    with patch.multiple(speed._Timing, alone=AsyncMock(), decode=AsyncMock(), together=AsyncMock()):
        await speed.ours(trial, "none")


if __name__ == "__main__":
    source, output, *names = sys.argv[1:]
    parts = [
        Part(name, f"tests.gpu.planted:{name}", 480, data="qwen3-omni" * ("sampler" in name))
        for name in names
    ]
    sys.exit(Runner(Path(source), Path(output), True, 1800, 1).run(MACHINE, [parts]))
