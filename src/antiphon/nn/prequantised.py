"""Checkpoints that were published quantised: AWQ, compressed-tensors and fp8.

config.json says whether we can read one. After that, each layer's own tensors say how it is stored.
"""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from antiphon.kernels.packing import Int4Codes
from antiphon.kernels.weights import BLOCK, GROUP
from antiphon.protocol.errors import LoadError

MARKS = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv")  # Only a quantised layer has one.
STACK_MARK = "_scale_inv"  # Follows the name of one fp8 tensor that holds all of a layer's experts.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # Where each of a word's eight outputs is
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_STRATEGIES = ("tensor", "channel", "group", "block")


def _kept_group(length: int, is_whole_row: bool) -> int | None:
    """The longest group of ours that lies within each of theirs."""
    return next((group for group in (GROUP, GROUP // 2, BLOCK) if is_whole_row or length % group == 0), None)


def int4_group(name: str, settings: Any) -> int | None:
    """From `quantization_config`, the group if int4 holds its weights as they are. May refuse them."""
    if not settings:
        return None
    try:
        groups = _groups(settings)
    except (ValueError, AttributeError, TypeError) as error:
        reason = error if isinstance(error, ValueError) else "settings that are not valid"
        raise LoadError(
            f"{name} is already quantised, with {reason}, which is not supported: "
            "use its AWQ, compressed-tensors, fp8 or original checkpoint."
        ) from error
    return min(filter(None, groups)) if groups and all(groups) else None


def _groups(settings: dict[str, Any]) -> list[int | None]:
    method = str(settings.get("quant_method", "an unnamed method")).lower()
    if method == "fp8" and list(settings.get("weight_block_size") or [GROUP] * 2) == [GROUP] * 2:
        return []
    if method == "awq":
        version = str(settings.get("version") or settings.get("format") or "gemm").lower()
        bits, length = settings.get("bits", 4), settings.get("group_size", GROUP)
        if (version, bits) != ("gemm", 4):
            raise ValueError(f"AWQ's {version} layout in {bits} bits")
        return [_kept_group(length, length < 0)]
    if method != "compressed-tensors":
        raise ValueError(method)
    if settings.get("transform_config"):
        raise ValueError("rotated weights")
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise ValueError("sparse storage")
    groups = []
    for scheme in (settings.get("config_groups") or {}).values():
        if not (weights := scheme.get("weights")):
            continue
        layout, bits = scheme.get("format") or settings.get("format"), weights.get("num_bits", 8)
        length, strategy = weights.get("group_size") or -1, weights.get("strategy") or "group"
        if layout not in _FORMATS or bits not in (4, 8):
            raise ValueError(f"the {layout} format in {bits} bits")
        if strategy not in _STRATEGIES or (weights.get("block_structure") or [GROUP] * 2) != [GROUP] * 2:
            raise ValueError(f"its own kind of {strategy} scales")
        is_in_order = weights.get("actorder") not in (True, "group", "dynamic")
        is_kept = (layout, bits) == ("pack-quantized", 4) and is_in_order
        groups.append(_kept_group(length, length < 0) if is_kept else None)
    return groups


@dataclass(frozen=True, eq=False)
class QuantisedMatrix:
    """A layer as published: each weight is its value, less its group's zero, times its group's scale."""

    values: Tensor  # (outputs, inputs)
    zeros: Tensor  # (outputs, groups)
    scales: Tensor
    groups: Tensor  # Of each input
    is_int4: bool

    def weight(self) -> Tensor:
        zeros, scales = (each.float()[:, self.groups] for each in (self.zeros, self.scales))
        return torch.empty(self.values.shape).copy_(self.values).sub_(zeros).mul_(scales)

    def codes(self) -> Int4Codes | None:
        """The same weights for the int4 kernels, if those can hold them."""
        length = int((self.groups == 0).sum())
        group = _kept_group(length, length == len(self.groups))
        if not (group and self.is_int4 and torch.equal(self.groups, self.groups.sort().values)):
            return None
        values, zeros, is_negative = self.values, self.zeros, self.scales < 0
        if is_negative.any():  # Our scales have no sign. Counting codes from the other end does as well.
            values = torch.where(is_negative[:, self.groups], 15 - values, values)
            zeros = torch.where(is_negative, 15 - zeros, zeros)
        zeros, scales = (each[:, self.groups[::group]] for each in (zeros, self.scales.abs()))
        return Int4Codes(values, zeros, scales, group)


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Along each row, from each word's lowest bits up."""
    octets = words.contiguous().view(torch.uint8)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], dim=2).flatten(1)


def _awq(words: Tensor) -> Tensor:
    """From (inputs, outputs / 8). Words are transposed before they are unpacked, since they are fewer."""
    words = words.T.contiguous()
    return torch.stack([(words >> 4 * at).to(torch.uint8) & 15 for at in _AWQ_NIBBLES], dim=1).flatten(0, 1)


def _group_length(inputs: int, count: int) -> int:
    """Shapes do not show a short last group: eight scales for 960 inputs may be for 120 each, or for 128."""
    length = inputs // count
    usual = 1 << (length - 1).bit_length()
    is_in_doubt = length != usual and (length % 8 or -(-inputs // usual) == count)
    if count > 1 and (inputs % count or is_in_doubt):
        raise ValueError(f"its {inputs} inputs are not in {count} whole groups of a usual length")
    return length


def read_stored(names: Container[str], read: Callable[[str], Tensor]) -> QuantisedMatrix:
    """From the tensors of one layer."""
    bits, zeros = 8, read("weight_zero_point") if "weight_zero_point" in names else None
    if "qweight" in names:
        bits, values, zeros, scales = 4, _awq(read("qweight")), _awq(read("qzeros")), read("scales").T
    else:
        scales = read("weight_scale" if "weight_scale" in names else "weight_scale_inv")
        scales = scales.reshape(len(scales) if scales.dim() else 1, -1)
        if "weight_packed" in names:
            words, (outputs, inputs) = read("weight_packed"), read("weight_shape").tolist()
            bits = 4 if words.shape[1] == -(-inputs // 8) else 8
            values, middle = _unpack(words, bits)[:, :inputs], 2 ** (bits - 1)  # Stored plus the middle code
            if zeros is not None and zeros.dtype == torch.int32:
                zeros = _unpack(zeros.T, bits).T[:outputs]
            else:
                zeros = torch.tensor(middle) if zeros is None else zeros.float() + middle
        else:
            values = read("weight")
    (outputs, inputs), (bands, count) = values.shape, scales.shape
    zeros = (torch.tensor(0) if zeros is None else zeros).expand(scales.shape)
    is_in_blocks = bands != outputs and scales.numel() > 1
    if is_in_blocks and (bands, count) != (-(-outputs // GROUP), -(-inputs // GROUP)):
        raise ValueError(f"its scales are neither by row nor by blocks of {GROUP}")
    if bands != outputs:
        band = torch.arange(outputs) // (GROUP if is_in_blocks else outputs)
        zeros, scales = zeros[band], scales[band]
    if "weight_g_idx" in names and (given := read("weight_g_idx").long()).min() >= 0:
        groups = given
    else:
        groups = torch.arange(inputs) // (GROUP if is_in_blocks else _group_length(inputs, count))
    return QuantisedMatrix(values, zeros, scales, groups, bits == 4)


def expand_stack(values: Tensor, scales: Tensor) -> Iterator[Tensor]:
    """Each matrix of (experts, outputs, inputs), by its own scales."""
    for weight, scale in zip(values, scales, strict=True):
        layer = {"weight": weight, "weight_scale": scale}
        yield read_stored(layer, layer.__getitem__).weight()
