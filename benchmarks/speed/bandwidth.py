"""How fast all the cores together can read memory."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from benchmarks.harness.report import cores

_BYTES = 2**30  # Far more than any cache holds
_WIDTH = 4096


def read_bandwidth() -> float:
    """Bytes a second, by the fastest of three ways of reading. NumPy's block gets huge pages."""
    parts = np.array_split(np.ones((_BYTES // 4 // _WIDTH, _WIDTH), np.float32), cores())
    readers: list[Callable[[np.ndarray], object]] = [
        lambda part: part.view(np.int32).max(),
        lambda part: torch.from_numpy(part).sum(),
        lambda part: torch.from_numpy(part) @ torch.ones(_WIDTH),
    ]
    seconds, threads = [], torch.get_num_threads()
    with ThreadPoolExecutor(len(parts), initializer=torch.set_num_threads, initargs=(1,)) as pool:
        for read in readers * 4:
            start = time.perf_counter()
            list(pool.map(read, parts))
            seconds.append(time.perf_counter() - start)
    torch.set_num_threads(threads)
    return _BYTES / min(seconds)
