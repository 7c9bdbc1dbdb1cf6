"""Rotary position embeddings."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from antiphon.nn.settings import refuse, unsupported

_COMMON_KEYS = ("rope_type", "type", "rope_theta", "original_max_position_embeddings")
_KEYS_OF_TYPE = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "truncate", "finetuned"),
}
INTERLEAVING_KEYS = ("mrope_interleaved", "interleaved")
_WITHOUT_EFFECT = {"partial_rotary_factor": (1,), "factor": (1,)} | dict.fromkeys(INTERLEAVING_KEYS, (False,))


def unsupported_rope(rope: Mapping[str, Any], head_size: int) -> str | None:
    """Everything in `rope_parameters` is there to change the rotation, so an unknown key counts too."""
    kind, sections = rope.get("rope_type"), rope.get("mrope_section")
    if kind not in _KEYS_OF_TYPE:
        return f"{kind} RoPE scaling (rope_type)" if kind else "rope_parameters for each type of layer"
    if kind != "default" and not rope.get("factor"):
        return f"{kind} RoPE scaling with no factor"
    read = {*_COMMON_KEYS, *_KEYS_OF_TYPE[kind]}
    if sections:
        read |= {"mrope_section", *INTERLEAVING_KEYS}
        if len({bool(rope[name]) for name in INTERLEAVING_KEYS if rope.get(name) is not None}) > 1:
            return "opposite values for mrope_interleaved and interleaved"
        if len(sections) != 3 or not (_is_interleaved(rope) or 2 * sum(sections) == head_size):
            return f"mrope_section={sections} for heads of size {head_size}"
    return unsupported(rope, {name: _WITHOUT_EFFECT.get(name, ()) for name in rope if name not in read})


def _is_interleaved(rope: Mapping[str, Any]) -> bool:
    return any(map(rope.get, INTERLEAVING_KEYS))


def _axes(rope: Mapping[str, Any], count: int) -> Tensor:
    """M-RoPE: which of time, height and width turns each of `count` frequencies."""
    index, sections = torch.arange(count), torch.tensor(rope.get("mrope_section") or (count, 0, 0))
    if _is_interleaved(rope):  # They take turns until each has its share, and time has the rest.
        return torch.where(index < 3 * sections[index % 3], index % 3, 0)
    return torch.arange(3).repeat_interleave(sections)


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
        refuse(unsupported_rope(rope, head_size))
        frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size)
        slowed, gain = _stretch(rope, frequencies)
        self._frequencies = frequencies * (1 - slowed) + frequencies / (rope.get("factor") or 1) * slowed
        # A table, because torch's cosine can differ in its last bit with a value's place in the batch.
        self.table = (self.rotation(torch.arange(positions)) * gain).to(device)
        self._axes = _axes(rope, len(frequencies)).repeat(2).to(device)

    def look_up(self, positions: Tensor) -> Tensor:
        """For (rows,) positions, or (rows, 3) with time, height and width."""
        if positions.dim() == 1:
            return self.table.index_select(0, positions)
        return self.table.gather(0, positions[:, self._axes])

    def rotation(self, distances: Tensor) -> Tensor:
        angles = distances[..., None].float() * self._frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1)
