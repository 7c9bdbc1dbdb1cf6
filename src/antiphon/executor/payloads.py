"""What one stage hands to the next, as bytes that the API process passes on unopened."""

import io
import pickle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from antiphon.engine.kv import Kv, Snapshot
from antiphon.engine.scope import Scope


def _tensor(raw: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(raw).view(dtype).view(shape) if len(raw) else torch.empty(shape, dtype=dtype)


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch's own pickles name their device, and hold all of the storage behind a view."""
        if not isinstance(value, Tensor):
            return NotImplemented
        flat = value.detach().cpu().contiguous().view(-1)
        raw = flat.view(torch.uint8).numpy() if len(flat) else np.zeros(0, np.uint8)
        return _tensor, (raw, value.dtype, tuple(value.shape))


def pack(value: Any) -> bytes:
    _Packer(file := io.BytesIO(), protocol=5).dump(value)
    return file.getvalue()


async def pack_input(item: Any) -> bytes:
    if not isinstance(item, Kv):
        return pack(item)
    with item:
        return pack(await item.export())


def unpack_input(payload: bytes, stage: Any, scope: Scope) -> Any:
    item = pickle.loads(payload)
    return Kv.restore(stage.scheduler, scope, item) if isinstance(item, Snapshot) else item
