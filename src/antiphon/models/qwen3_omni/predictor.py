"""Makes a frame: chooses the talker's code, then predicts and chooses the other fifteen."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from antiphon.kernels.ops import MAX_REPLAYED_ROWS, private_store
from antiphon.kernels.paged import Layout, Run, pages_for
from antiphon.kernels.transfer import upload
from antiphon.nn.checkpoint import Checkpoint
from antiphon.nn.decoder import Decoder
from antiphon.nn.llama import heads_of, load_layers
from antiphon.nn.rotary import Rotary
from antiphon.nn.stack import Stack
from antiphon.plugin import Output, Sampler, choose_on_device, choose_on_host

MAX_BATCH = MAX_REPLAYED_ROWS
_CONTROL_CODES = 1024  # The last ids of the talker's vocabulary. Only the end may be chosen.

Frame = list[int]


@dataclass(frozen=True, eq=False)
class Opening:
    talked: Output
    sampler: Sampler  # For the first code
    finer_sampler: Sampler


class Predictor:
    """A frame starts from an empty cache and is short, so a batch runs whole, outside the scheduler.

    Codes are chosen on the device, so the host waits once a frame and not sixteen times.
    """

    def __init__(self, root: Checkpoint, talker_config: Any, talker: Decoder) -> None:
        config, end_code = talker_config.code_predictor_config, talker_config.codec_eos_token_id
        body, backend, self._count = root / "model", root.backend, config.num_code_groups - 1
        self._talker, self._vocabulary = talker, config.vocab_size
        self._forbidden = np.setdiff1d(np.arange(talker.vocabulary)[-_CONTROL_CODES:], end_code)
        self._tables = [body.table(f"codec_embedding.{index}") for index in range(self._count)]
        self._heads = [root.projection(f"lm_head.{index}") for index in range(self._count)]
        heads, self._pages_each = heads_of(config), pages_for(self._count + 1)
        self._rotary = Rotary(config.rope_parameters, heads.size, self._count + 1, backend.device)
        layers = load_layers(body, config)
        store = private_store(backend, len(layers), MAX_BATCH * self._pages_each, heads.keys, heads.size)
        self._stack = Stack(layers, body.norm("norm", config.rms_norm_eps), store, backend, ())
        self._layout = cache(self._lay_out)  # A graph reads these for as long as it lives.
        self._choose = choose_on_device if backend.runs_behind else choose_on_host
        self._frames = backend.replaying(self._predict)

    def _lay_out(self, batch: int, start: int, rows: int) -> Layout:
        each = self._pages_each
        runs = [Run(range(index * each, (index + 1) * each), start, rows) for index in range(batch)]
        positions = np.tile(np.arange(start, start + rows), batch)
        rotation = self._rotary.look_up(upload(positions, self._talker.device))
        return Layout(runs, np.zeros_like(positions), positions + 1, rotation)

    def _predict(
        self, hidden: Tensor, logits: Tensor, adjustments: Tensor, plans: Tensor, finer_plans: Tensor
    ) -> tuple[Tensor, Tensor]:
        codes = [self._choose(logits, plans, adjustments)]
        total = self._talker.embed(codes[0])
        x, batch, start = torch.stack([hidden, total], dim=1).flatten(0, 1), len(hidden), 0
        for head, table, plan in zip(self._heads, self._tables, finer_plans.unbind(1), strict=True):
            rows = len(x) // batch
            states = self._stack(x, self._layout(batch, start, rows))[rows - 1 :: rows]
            codes.append(self._choose(head(states).float(), plan))
            x = table.index_select(0, codes[-1]).to(total.dtype)
            total, start = total + x, start + rows
        return torch.stack(codes, dim=1), total

    def __call__(self, openings: list[Opening]) -> list[tuple[Frame, Tensor]]:
        """Each frame's codes, and the sum of their embeddings. The samplers are left as they were."""
        vocabulary = self._talker.vocabulary
        adjustments = np.stack([each.sampler.adjustments(vocabulary) for each in openings])
        adjustments[:, 0, self._forbidden] = -np.inf
        plans = np.concatenate([each.sampler.plan(vocabulary) for each in openings])
        finer_plans = np.stack([each.finer_sampler.plan(self._vocabulary, self._count) for each in openings])
        codes, totals = self._frames(
            torch.cat([each.talked.hidden for each in openings]),
            torch.cat([each.talked.logits for each in openings]),
            *(upload(values, self._talker.device) for values in (adjustments, plans, finer_plans)),
        )
        return list(zip(codes.tolist(), totals.split(1), strict=True))
