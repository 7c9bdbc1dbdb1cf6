"""Rotary position embeddings."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def _stretch(rope: Mapping[str, Any], frequencies: Tensor) -> tuple[Tensor | float, float]:
    """How far each frequency is slowed by `factor`, from 0 to 1, and the gain on cosines and sines."""
    kind, trained = rope["rope_type"], rope.get("original_max_position_embeddings", 0)
    if kind == "llama3":
        turns = trained * frequencies / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        return 1 - ((turns - low) / (high - low)).clamp(0, 1), 1.0
    if kind == "yarn":
        half = len(frequencies)
        low, high = (
            half * math.log(trained / (turns * 2 * math.pi)) / math.log(rope["rope_theta"])
            for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
        )
        if rope.get("truncate", True):
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * half - 1)
        gain = rope.get("attention_factor") or 1 + 0.1 * math.log(max(rope["factor"], 1))
        return ((torch.arange(half) - low) / max(high - low, 0.001)).clamp(0, 1), gain
    return float(kind == "linear"), 1.0


class Rotary:
    def __init__(self, rope: Mapping[str, Any], head_size: int, positions: int, device: torch.device) -> None:
        frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size)
        slowed, gain = _stretch(rope, frequencies)
        self._frequencies = frequencies * (1 - slowed) + frequencies / (rope.get("factor") or 1) * slowed
        # A table, because torch's cosine can differ in its last bit with a value's place in the batch.
        self.table = (self.rotation(torch.arange(positions)) * gain).to(device)
        # With sections, frequencies take turns among time, height and width until each has its share.
        index, sections = torch.arange(len(frequencies)), rope.get("mrope_section") or (0, 0, 0)
        axes = torch.where(index < 3 * torch.tensor(sections)[index % 3], index % 3, 0)
        self._axes = axes.repeat(2).to(device)

    def look_up(self, positions: Tensor) -> Tensor:
        """For (rows,) positions, or (rows, 3) with time, height and width."""
        if positions.dim() == 1:
            return self.table.index_select(0, positions)
        return self.table.gather(0, positions[:, self._axes])

    def rotation(self, distances: Tensor) -> Tensor:
        angles = distances[..., None].float() * self._frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1)
