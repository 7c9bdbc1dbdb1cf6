"""The host's time for a GPU's step at full size, with no GPU: all runs but the launches.

python -m benchmarks.gpu.host_time [--only thinker|bagel] [--profile] [--source ../shared/models]

The weights are on the meta device, and a decoder's layers, which a GPU replays or launches, are left out.
Every other launch or copy is counted, and costs nothing. Times are the thread's own.
"""

import argparse
import asyncio
import cProfile
import gc
import json
import os
import pstats
import tempfile
import time
import timeit
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from antiphon.executor.messages import Cancel, Emitted, Ended, HaveRead, Submit, write_message
from antiphon.kernels.gpu.graphs import Replayed
from antiphon.kernels.gpu.step import Step
from antiphon.kernels.ops import MAX_REPLAYED_ROWS, Compiled, Network, Replayable
from antiphon.kernels.paged import Layout
from antiphon.kernels.reference import TorchBackend, TorchOps
from antiphon.loader import dummy, hardware
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.events import Progress, TextDelta
from antiphon.protocol.requests import CompletionRequest, Request
from antiphon.protocol.sampling import SamplingParams
from antiphon.worker import loading
from antiphon.worker.host import Host, Loaded
from benchmarks.harness.report import print_machine, print_table
from benchmarks.inputs.bagel_cases import Cases, picture_request
from benchmarks.peers.omni import copy_tokenizer, real_settings

META = torch.device("meta")
_PROMPT_TOKENS, _LETTER = 500, 70
_VIEWS = {"__getitem__", "split", "split_with_sizes", "view", "view_as", "flatten", "unflatten", "expand"}
_STYLES: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "top-k, top-p and a penalty": {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05},
}


def _outline(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_outline, value))
    if isinstance(value, slice):
        return value.start, value.stop
    return (
        (value.shape, value.dtype, value.is_meta)
        if hasattr(value, "is_meta")
        else getattr(value, "shape", value)
    )


class StandIn(TorchFunctionMode):
    """A launch gives back what it gave before for the same shapes. Views, and work on the host, are run."""

    def __init__(self) -> None:
        super().__init__()
        self.launches, self._own_seconds, self._detour = 0, 0.0, 0.0
        self._launched: dict[Any, Any] = {}
        self._fetched = 0.0
        self.idle: list[float] = []  # From each fetch of tokens to the next replay
        trial = partial(timeit.repeat, torch.zeros(1).dim, timer=self.clock, number=200, repeat=15)
        usual = median(trial())
        with self:
            self._detour = (median(trial()) - usual) / 200

    def clock(self) -> float:
        """The thread's time, less what was spent here and on the way here"""
        return time.thread_time() - self._own_seconds

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        began, kwargs, real = time.thread_time(), kwargs or {}, 0.0
        key = function, _outline(args), _outline([*kwargs.values()])
        if function is Tensor.tolist and args[0].is_meta:
            result, self._fetched = [[_LETTER]] * args[0].shape[0], began - self._own_seconds
        elif key in self._launched:
            result, self.launches = self._launched[key], self.launches + 1
        else:
            real = time.thread_time()
            result = function(*args, **kwargs)
            real = time.thread_time() - real
            made = (
                args[0]
                if function is Tensor.__setitem__
                else result[0]
                if isinstance(result, tuple) and result
                else result
            )
            is_new = (
                isinstance(made, Tensor)
                and made.is_meta
                and not (made._is_view() and function.__name__ in _VIEWS)
            )
            if is_new and (result is not args[0] or function.__name__.endswith("_")):
                self._launched[key] = result
        self._own_seconds += time.thread_time() - began - real + self._detour
        return result

    def replay(self) -> None:
        self.launches += 1
        self.idle.append(self.clock() - self._fetched)


class _Idle(TorchBackend):
    """It lays out and uploads each step, and is its own recorder of graphs."""

    def __init__(self) -> None:
        super().__init__(META, torch.bfloat16)
        self._steps = WeakKeyDictionary[Layout, Step]()

    def replaying(self: Any, function: Replayable, most_rows: int = MAX_REPLAYED_ROWS) -> Replayable:
        return Replayed(function, self, self._steps, most_rows)

    def record(self, run: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        return run(), lambda: self.replay()

    def replay(self) -> None:
        pass

    def compile(self, network: Network) -> Compiled:
        def run(x: Tensor, layout: Layout | None = None) -> Tensor:
            if layout and layout not in self._steps:
                self._steps[layout] = Step.upload(layout, META)
            return x if layout else network(TorchOps(META, None), x)

        return run


class _Shapes(dummy.RandomTensors):
    def __init__(self, config: Any, _: Any, shapes: Any) -> None:
        super().__init__(config, TorchBackend(torch.device("cpu"), torch.bfloat16), shapes)

    def read(self, name: str) -> Tensor:
        return torch.empty(self._shapes[dummy._plain(name)], dtype=torch.bfloat16, device=META)


def _load(folder: Path, **flags: Any) -> Loaded:
    with ExitStack() as stack:
        stack.enter_context(patch.object(hardware, "choose_backend", lambda *_: _Idle()))
        stack.enter_context(patch.object(hardware, "_choose_device", lambda _: META))
        stack.enter_context(patch.object(hardware, "free_memory", lambda _: 80 * 2**30))
        stack.enter_context(patch.object(loading, "RandomTensors", _Shapes))
        stack.enter_context(patch.dict(loading._CHUNK_ROWS, meta=loading._CHUNK_ROWS["cuda"]))
        return loading.load_model(
            EngineConfig(str(folder), load_format="dummy", quantization="none", **flags)
        )


async def _time_steps(loaded: Loaded, requests: list[Request], steps: int) -> list[str]:
    """The median step, of those in which every request has an event. The first third only warm up."""
    stand_in, marks, done = StandIn(), list[tuple[float, int]](), asyncio.Queue[Ended]()

    def send(messages: list[Any]) -> None:
        write_message(pipe, messages)
        events = [each for each in messages if isinstance(each, Emitted)]
        if sum(isinstance(each.event, TextDelta | Progress) for each in events) == len(requests):
            marks.append((stand_in.clock(), stand_in.launches))
        for each in events if len(marks) > steps else ():
            host.receive(Cancel(each.request_id))
        for each in messages:
            if isinstance(each, Ended):
                done.put_nowait(each)

    host = Host(loaded, send)
    with open(os.devnull, "wb") as pipe, patch.object(_Idle, "replay", stand_in.replay), stand_in:
        for index, request in enumerate(requests):
            host.receive(Submit.of(index, request))
            host.receive(HaveRead(index, 2 * steps))
        for _ in requests:
            if error := (await done.get()).error:
                raise error
    gaps = [(b[0] - a[0], b[1] - a[1]) for a, b in pairwise(marks[steps // 3 : steps])]
    seconds, launches = map(median, zip(*gaps, strict=True))
    idle = f"{1000 * median(stand_in.idle[steps // 3 :]):.2f} ms" if stand_in.idle else ""
    return [f"{1000 * seconds:.2f} ms", idle, f"{launches:.0f}"]


def _texts(streams: int, style: str) -> list[Request]:
    prompt = tuple(3 + index % 200 for index in range(_PROMPT_TOKENS))
    samplings = (SamplingParams(**_STYLES[style], seed=seed, ignore_eos=True) for seed in range(streams))
    return [CompletionRequest(prompt=prompt, sampling=each, cache_salt=str(each.seed)) for each in samplings]


def _thinker(source: Path, folder: Path) -> tuple[Loaded, dict[str, tuple[list[Request], int]]]:
    (folder / "config.json").write_text(json.dumps(real_settings(source / "qwen3-omni", {})))
    copy_tokenizer(source / "qwen3-omni", folder)
    return _load(folder, pipeline="qwen3_omni_moe_thinker_only"), {
        f"Qwen3-Omni's thinker, {streams} at once, {style}": (_texts(streams, style), 150)
        for streams in (1, 32)
        for style in _STYLES
    }


def _bagel(source: Path, folder: Path) -> tuple[Loaded, dict[str, tuple[list[Request], int]]]:
    Cases(source / "bagel").write_config(folder)
    return _load(folder), {"BAGEL, a guided step at 1,024 pixels": ([picture_request("A fox")], 30)}


PARTS = {"thinker": _thinker, "bagel": _bagel}


async def _measure(make: Callable[[Path], Any], profile: bool) -> list[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        loaded, cases = make(Path(folder))
    gc.collect()
    gc.freeze()  # As a worker does
    computing, rows = asyncio.create_task(loaded[1].run()), []
    for name, (requests, steps) in cases.items():
        rows.append([name, *await _time_steps(loaded, requests, steps)])
        if profile:
            with cProfile.Profile(time.thread_time) as profiler:
                await _time_steps(loaded, requests, steps)
            print(f"{name}: {steps} steps")
            pstats.Stats(profiler).sort_stats("cumulative").print_stats("antiphon", 45)
    computing.cancel()
    gc.unfreeze()  # Or Triton reports leaks at exit.
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--source", type=Path, default=Path("../shared/models"))
    args, rows = parser.parse_args(), []
    for name in args.only:
        rows += asyncio.run(_measure(partial(PARTS[name], args.source), args.profile))
    print_table(
        ["A step", "The host's time", "Of which the device is idle", "Launches, beside the layers"], rows
    )
    print_machine("antiphon", "torch")


if __name__ == "__main__":
    main()
