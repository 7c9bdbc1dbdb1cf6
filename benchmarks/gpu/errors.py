"""How far rows are from a float32 reference. A NaN on either side fails every comparison."""

import torch
from torch import Tensor

from benchmarks.gpu.trial import Trial

_WORST_KERNEL = 0.01  # Each rounding to bfloat16 adds about 0.002.
_UNLUCKY_ROW = 0.05  # Where two keys score nearly alike, rounding alone can do this much.
_NOISIEST_PEER = 0.1  # Beyond this, a comparison would let anything through.


def row_errors(got: Tensor, expected: Tensor) -> Tensor:
    assert got.shape == expected.shape, f"{got.shape} is not {expected.shape}"
    errors = (got.to(expected) - expected).norm(dim=-1) / expected.norm(dim=-1)
    return errors.nan_to_num(torch.inf, torch.inf).cpu()


def check_kernel(trial: Trial, name: str, errors: dict[str, Tensor]) -> None:
    """`errors` are those of each variant."""
    worst = max(errors, key=lambda variant: errors[variant].max())
    error = float(errors[worst].max())
    trial.check(name, error <= _WORST_KERNEL, f"{error:.2%} off at worst, with {worst}")


def check_like_peer(trial: Trial, name: str, ours: Tensor, theirs: Tensor) -> None:
    """Errors grow with depth, and a near tie changes an expert. transformers' in bfloat16 show how much."""
    typical, worst = ([float(of(each)) for each in (ours, theirs)] for of in (torch.median, torch.max))
    holds = typical[0] <= 2 * typical[1] <= 2 * _NOISIEST_PEER
    holds &= worst[0] <= max(2 * worst[1], _UNLUCKY_ROW) < torch.inf
    note = "{:.2%} off (transformers {:.2%}), and {:.2%} at worst ({:.2%})".format(*typical, *worst)
    trial.check(name, holds, note)
