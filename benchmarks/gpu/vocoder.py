"""Qwen3-Omni's whole vocoder in bfloat16, in the chunks and batches of a server, against transformers."""

import json

import numpy as np
import torch
from transformers import AutoConfig, Qwen3OmniMoeCode2Wav

from antiphon.models.qwen3_omni.vocoder import MAX_BATCH, MAX_CHUNK, Vocoder
from benchmarks.gpu.errors import check_like_peer, row_errors
from benchmarks.gpu.layers import in_both_types, random_peer
from benchmarks.gpu.networks import bfloat16_backend
from benchmarks.gpu.trial import Trial

_ROW = 1920  # Samples that are compared together: a frame's


def _temper(peer: torch.nn.Module) -> None:
    """Keeps the sound within full scale, beyond which both sides would be clipped and so agree."""
    for name, weight in peer.named_parameters():
        if name.endswith("conv2.conv.weight") or name == f"decoder.{len(peer.decoder) - 1}.conv.weight":
            weight /= 8
        elif name.endswith("conv.bias"):  # A constant is easy to get right.
            weight /= 16


def _rows(samples: torch.Tensor) -> torch.Tensor:
    return samples[:, -(samples.shape[1] // _ROW * _ROW) :].reshape(-1, _ROW)


def check(trial: Trial) -> None:
    settings = (trial.data / trial.sized("full-size-config.json", "tiny/config.json")).read_bytes()
    config = AutoConfig.for_model(**json.loads(settings)).code2wav_config
    # A stream's chunks grow, and pass its window. Each length is a graph for each height of batch.
    chunks, batches = trial.sized(([4, 8, 16, *[MAX_CHUNK] * 4], [1, 3, MAX_BATCH]), ([2, 1], [2]))
    backend = bfloat16_backend(trial)
    peer, checkpoint = random_peer(Qwen3OmniMoeCode2Wav, config, backend)
    _temper(peer)
    vocoder = Vocoder(checkpoint, config)
    codes = torch.randint(config.codebook_size, (max(batches), sum(chunks), config.num_quantizers))
    expected, theirs = in_both_types(
        peer, lambda _: _rows(torch.cat([peer(each.mT.to(backend.device))[0] for each in codes.split(1)]))
    )
    for batch in batches:
        states, sounds = [vocoder.begin() for _ in range(batch)], []
        for chunk in codes[:batch].split(chunks, dim=1):
            states, samples = zip(*vocoder([*zip(states, chunk.tolist(), strict=True)]), strict=True)
            sounds.append(np.stack(samples))
        rows = _rows(torch.from_numpy(np.concatenate(sounds, axis=1)))
        check_like_peer(trial, f"{batch} at once", row_errors(rows, expected[: len(rows)]), theirs)
