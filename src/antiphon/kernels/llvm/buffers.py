"""Where a recorded program keeps its activations."""

import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from antiphon.kernels.weights import PANEL, round_up

# A backend's programs share this memory, since they run one at a time and keep nothing in it.
Scratch = weakref.WeakValueDictionary[tuple[object, ...], Tensor]


@dataclass(eq=False)
class Buffer:
    """Activations to come: `fan` rows for each row of a step, `width` columns of `memory` in use."""

    memory: Tensor
    width: int
    fan: int

    @property
    def stride(self) -> int:
        return self.memory.stride(0)


class Buffers:
    def __init__(self, capacity: int, scratch: Scratch) -> None:
        self._capacity = capacity
        self._scratch = scratch
        self._taken: Counter[tuple[object, ...]] = Counter()
        self._idle: defaultdict[tuple[object, ...], list[Tensor]] = defaultdict(list)

    def take(self, width: int, fan: int = 1, dtype: torch.dtype = torch.float32) -> Buffer:
        # One spare panel keeps rows of power-of-two widths out of each other's cache sets.
        shape = (self._capacity * fan, round_up(width, PANEL) + PANEL)
        idle = self._idle[shape, dtype]
        if not idle:
            self._taken[shape, dtype] += 1
            key = shape, dtype, self._taken[shape, dtype]
            idle.append(self._scratch.setdefault(key, torch.empty(shape, dtype=dtype)))
        memory = idle.pop()
        buffer = Buffer(memory, width, fan)
        # Calls run in order, so memory is free for later ones once the network has dropped its name.
        weakref.finalize(buffer, idle.append, memory).atexit = False
        return buffer
