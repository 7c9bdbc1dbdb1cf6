"""A fault for one tensor-parallel rank. A follower imports this, so it imports little."""

from unittest import mock

from antiphon.kernels.reference import TorchOps


def _gated_silu(ops, x, original=TorchOps.gated_silu):
    if len(x) > 100:
        raise RuntimeError("out of memory")
    return original(ops, x)


_patch = mock.patch.object(TorchOps, "gated_silu", _gated_silu)


def set_short(is_short, _shard=None):
    """A step of many rows then fails in its first MLP, with one sum done and the others owed."""
    (_patch.start if is_short else _patch.stop)()
