"""CUDA graphs: a small step is hundreds of launches, and each takes Python longer than it takes the GPU."""

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from antiphon.kernels.gpu.step import Step, refill
from antiphon.kernels.ops import MAX_REPLAYED_ROWS, Replayable
from antiphon.kernels.paged import Layout

_HEIGHTS = [2**power for power in range(MAX_REPLAYED_ROWS.bit_length())]
_MAX_PAGES = 2**14  # Of one sequence
_STEP_WORDS = 32  # Room for all else that a step says of a row

Outputs = tuple[Tensor, ...]


class Recorder:
    """Its graphs share their working memory, so a graph's outputs last only until the next replay of any."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._memory = torch.cuda.graph_pool_handle()

    def record(self, run: Callable[[], Outputs]) -> tuple[Outputs, Callable[[], None]]:
        """Where the outputs will be, and the replay that writes them."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device):
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                run()  # Kernels cannot be compiled, nor constants uploaded, during a recording.
            with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
                outputs = run()
        return outputs, graph.replay


@dataclass(frozen=True, eq=False)
class _Graph:
    inputs: Sequence[Tensor]
    step: Tensor
    outputs: Outputs
    replay: Callable[[], None]


def _padded(layout: Layout, height: int) -> Layout:
    rows = np.minimum(np.arange(height), len(layout.runs) - 1)
    return Layout([layout.runs[row] for row in rows.tolist()], layout.first[rows], layout.stop[rows])


def _fill(buffers: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    for buffer, rows in zip(buffers, inputs, strict=True):
        count, height = rows.shape[0], buffer.shape[0]
        if count < height:
            buffer[:count], buffer[count:] = rows, rows[-1]
        else:
            buffer.copy_(rows if count == height else rows[:height])


class Replayed:
    """Has a graph for each power of two, all recorded at the first call, which is the server's warm-up.

    Spare rows repeat the last real one. They then read no other weights, and write only what it writes.
    """

    def __init__(
        self, function: Replayable, recorder: Recorder, steps: MutableMapping[Layout, Step], most_rows: int
    ) -> None:
        self._heights = [height for height in _HEIGHTS if height <= most_rows]
        self._function = function
        self._recorder = recorder
        self._steps = steps
        self._graphs: list[_Graph] = []

    def __call__(self, *inputs: Tensor, layout: Layout | None = None) -> Outputs:
        rows = inputs[0].shape[0]
        if rows > self._heights[-1] or (layout and max(len(run.pages) for run in layout.runs) > _MAX_PAGES):
            return self._run(inputs, layout)
        if not self._graphs:  # The tallest first, so that the others fit in its memory.
            self._graphs = [self._record(height, inputs, layout) for height in reversed(self._heights)][::-1]
        graph = self._graphs[(rows - 1).bit_length()]
        height = graph.inputs[0].shape[0]
        _fill(graph.inputs, inputs)
        if layout:
            refill(graph.step, layout if rows == height else _padded(layout, height))
        graph.replay()
        return tuple((output if rows == height else output[:rows]).clone() for output in graph.outputs)

    def _run(self, inputs: Sequence[Tensor], layout: Layout | None) -> Outputs:
        return self._function(*inputs, layout=layout) if layout else self._function(*inputs)

    def _record(self, height: int, inputs: Sequence[Tensor], layout: Layout | None) -> _Graph:
        buffers = [rows.new_empty(height, *rows.shape[1:]) for rows in inputs]
        _fill(buffers, inputs)
        step = inputs[0].new_zeros(height * (_MAX_PAGES + _STEP_WORDS) if layout else 0, dtype=torch.int32)
        if layout:
            layout = _padded(layout, height)
            self._steps[layout] = Step.upload(layout, step.device, step)
        return _Graph(buffers, step, *self._recorder.record(lambda: self._run(buffers, layout)))
