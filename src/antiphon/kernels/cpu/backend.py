"""The quantised CPU backend: a network is recorded once, then each step is one native call."""

import numpy as np
import torch
from torch import Tensor

from antiphon.kernels.cpu.floats import FloatBackend
from antiphon.kernels.llvm import editing
from antiphon.kernels.llvm.attention import SEGMENT, TILE_ROWS
from antiphon.kernels.llvm.buffers import Scratch
from antiphon.kernels.llvm.emit import STEP_FIELDS, Kernel
from antiphon.kernels.llvm.machine import Machine, machine_for
from antiphon.kernels.llvm.recorder import CallRecorder, run_once
from antiphon.kernels.llvm.target import CpuTarget
from antiphon.kernels.llvm.values import LANES
from antiphon.kernels.ops import Backend, Compiled, Network
from antiphon.kernels.paged import PAGE, Indices, KvStore, Layout
from antiphon.kernels.reference import TorchBackend
from antiphon.kernels.weights import round_up

_ARENA_BYTES = 64 * 2**20
_ROW_GRAIN = 256  # Capacity grows in steps, since each growth records again. Untouched rows cost nothing.


def _layout_arrays(layout: Layout) -> dict[str, np.ndarray]:
    tiles: list[tuple[int, int, int, int]] = []
    segments: list[tuple[int, int, int, int]] = []
    splits: list[tuple[int, int, int]] = []
    page_table: list[int] = []
    row = 0
    for run in layout.runs:
        end, count = row + run.rows, -(-int(layout.stop[row]) // SEGMENT) if run.rows == 1 else 1
        # A decoding row has too few KV heads to keep the threads evenly busy, so they share its keys.
        if 1 < count <= _ROW_GRAIN - len(segments):
            splits.append((row, len(segments), len(segments) + count))
            segments += [(row, 1, len(page_table), segment) for segment in range(count)]
        else:
            tiles += [
                (top, min(TILE_ROWS, end - top), len(page_table), -1) for top in range(row, end, TILE_ROWS)
            ]
        page_table += run.pages
        row = end
    arrays = {
        "tiles": np.array(segments + tiles[::-1], dtype=np.int64),  # Late rows see most, so they start first.
        "splits": np.array(splits, dtype=np.int64),
        "page_table": np.array(page_table, dtype=np.int64),
        "slots": layout.slots,
        "first": layout.first,
        "stop": layout.stop,
    }
    if layout.rotation is not None:
        arrays["rotation"] = layout.rotation.contiguous().numpy()
    return arrays


def _stretches(old: Indices, new: Indices) -> Tensor:
    """From slots that run up or down, the lowest old and new slot and the length of each stretch."""
    starts = np.flatnonzero(np.diff(old // PAGE, prepend=-1) | np.diff(new // PAGE, prepend=-1))
    lowest = (np.minimum.reduceat(slots, starts) for slots in (old, new))
    return torch.from_numpy(np.column_stack([*lowest, np.diff(starts, append=len(old))]))


class _Program:
    def __init__(self, machine: Machine, network: Network, scratch: Scratch) -> None:
        self._scratch = scratch
        self._machine = machine
        self._network = network
        self._capacity = 0

    def _record(self, rows: int, width: int) -> None:
        self._capacity = round_up(rows, _ROW_GRAIN)
        recorder = CallRecorder(self._machine, self._capacity, self._scratch)
        given = recorder.buffer(width)
        result = self._network(recorder, given)
        self._input = given.memory.numpy()[:, :width]
        self._output = result.memory.numpy()[:, : result.width]
        self._table, self._referenced = recorder.table(), [given.memory, *recorder.referenced]

    def __call__(self, x: Tensor, layout: Layout | None = None) -> Tensor:
        rows, width = x.shape
        if rows > self._capacity:
            self._record(rows, width)
        self._input[:rows] = x.float().numpy()
        arrays = _layout_arrays(layout) if layout else {}
        fields = {name: array.ctypes.data for name, array in arrays.items()}
        fields |= {"one": 1, "rows": rows, "tile_count": len(arrays.get("tiles", ()))}
        fields["split_count"] = len(arrays.get("splits", ()))
        self._machine.run(
            self._table, np.array([fields.get(name, 0) for name in STEP_FIELDS], dtype=np.int64)
        )
        return torch.from_numpy(self._output[:rows].copy())


class CpuBackend(TorchBackend):
    def __init__(self, threads: int, target: CpuTarget | None = None, bits: int = 8) -> None:
        super().__init__(torch.device("cpu"), torch.float32, quantized=True, bits=bits)
        self._scratch = Scratch()
        self._machine = machine_for(target or CpuTarget.host(), threads)
        self.cache_dtype = torch.float16 if self._machine.target.converts_half else torch.float32
        self._arena = torch.empty(0, dtype=torch.int8)
        self.filters = self.unquantised().filters

    def allocate(self, size: int) -> Tensor:
        room = self._arena
        if size > len(room):  # NumPy asks for huge pages for so large a block, which spares TLB misses.
            block = np.empty(max(size + 64, _ARENA_BYTES), dtype=np.int8)
            room = torch.from_numpy(block[-block.ctypes.data % 64 :])
        if size < _ARENA_BYTES:  # Each arena that is left behind wastes part of a huge page.
            self._arena = room[round_up(size, 64) :]
        return room[:size]

    def unquantised(self) -> Backend:
        return FloatBackend(self._machine)

    def page_bytes(self, layers: int, heads: int, size: int) -> int:
        return layers * heads * PAGE * (size + round_up(size, LANES)) * self.cache_dtype.itemsize

    def kv_store(self, memory: Tensor, layers: int, heads: int, size: int) -> KvStore:
        pages = memory[:, : self.page_bytes(layers, heads, size)].view(self.cache_dtype)
        both = pages.unflatten(1, (layers, heads, -1)).transpose(0, 1)
        keys, values = both[..., : size * PAGE], both[..., size * PAGE :]
        return KvStore(
            keys.unflatten(3, (size, PAGE)).transpose(3, 4), values.unflatten(3, (PAGE, -1))[..., :size]
        )

    def move(self, store: KvStore, old: Indices, new: Indices) -> None:
        self._edit(editing.move, store, _stretches(old, new))

    def turn(self, store: KvStore, slots: Indices, rotation: Tensor) -> None:
        self._edit(editing.turn, store, _stretches(slots, slots), angles=rotation)

    def _edit(self, kernel: Kernel, store: KvStore, stretches: Tensor, **others: Tensor) -> None:
        layers, _, heads, _, size = store.keys.shape
        run_once(
            self._machine, kernel, layers * heads, stretches=stretches, count=len(stretches),
            keys=store.keys, page_stride=store.keys.stride(1), size=size, **others,
        )  # fmt: skip

    def compile(self, network: Network) -> Compiled:
        return _Program(self._machine, network, self._scratch)
