"""Completes a frame: from the talker's first code, the other fifteen."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from antiphon.engine.sampler import Sampler
from antiphon.kernels.paged import Run, pages_for
from antiphon.nn.checkpoint import Checkpoint
from antiphon.nn.decoder import Decoder, DecoderWeights
from antiphon.nn.llama import heads_of, load_layer
from antiphon.nn.rotary import Rotary

MAX_BATCH = 64


@dataclass(frozen=True, eq=False)
class Opening:
    rows: Tensor  # The talker's last state, and the embedding of its code
    sampler: Sampler


class Predictor:
    """A frame starts from an empty cache and is short, so a batch runs whole, outside the scheduler."""

    def __init__(self, root: Checkpoint, config: Any) -> None:
        body, backend, self._count = root / "model", root.backend, config.num_code_groups - 1
        self._tables = [body.table(f"codec_embedding.{index}") for index in range(self._count)]
        self._heads = [root.projection(f"lm_head.{index}") for index in range(self._count)]
        rotary = Rotary(config.rope_parameters, heads_of(config).size, self._count + 1, backend.device)
        layers = [
            load_layer(body / "layers" / index, config, index) for index in range(config.num_hidden_layers)
        ]
        weights = DecoderWeights(
            self._tables[0], rotary, layers, body.norm("norm", config.rms_norm_eps), None
        )
        self._pages_each = pages_for(self._count + 1)
        self._decoder = Decoder(weights, backend, MAX_BATCH * self._pages_each)

    def _feed(self, x: Tensor, batch: int, start: int) -> Tensor:
        rows, each = len(x) // batch, self._pages_each
        runs = [Run(range(index * each, (index + 1) * each), start, rows) for index in range(batch)]
        positions = np.tile(np.arange(start, start + rows), batch)
        return self._decoder.forward(x, positions, runs, np.zeros_like(positions), positions + 1)[
            rows - 1 :: rows
        ]

    def __call__(self, openings: list[Opening]) -> list[tuple[list[int], Tensor]]:
        """Each frame's remaining codes, and the sum of all its codes' embeddings."""
        x = torch.cat([opening.rows for opening in openings])
        total, start, columns = x[1::2], 0, []
        for head, table in zip(self._heads, self._tables, strict=True):
            logits = head(self._feed(x, len(openings), start)).float().cpu().numpy()
            start += len(x) // len(openings)
            columns.append(
                [opening.sampler.sample(row) for opening, row in zip(openings, logits, strict=True)]
            )
            x = table[columns[-1]].to(total.dtype)
            total = total + x
        return list(zip(map(list, zip(*columns, strict=True)), total.split(1), strict=True))
