"""A follower's process: it answers each call that rank 0 sends, until rank 0 has gone."""

import contextlib
import ctypes
import gc
import os
import pickle
import signal
import sys
from collections.abc import Callable
from typing import Any

from antiphon.protocol.errors import AntiphonError

_PR_SET_PDEATHSIG = 1


def _answer(call: Callable[[Any], object], subject: object, rank: int) -> object:
    try:
        return call(subject)
    except AntiphonError as error:
        return error
    except Exception as error:  # Not every kind can be pickled.
        return RuntimeError(f"{type(error).__name__} on rank {rank}: {error}")


def main() -> None:
    parent, rank, gpu = map(int, sys.argv[1:])
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # Even in the middle of a step
    if os.getppid() != parent:
        return
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    gc.disable()
    import torch  # Only now, since it takes seconds, and what it prints must not reach the pipe

    gc.freeze()
    gc.enable()
    if gpu >= 0:
        torch.cuda.set_device(gpu)
    with contextlib.suppress(EOFError, BrokenPipeError):
        shard = _answer(pickle.load(incoming), rank, rank)
        answer: object = shard if isinstance(shard, Exception) else None
        while True:
            pickle.dump(answer, outgoing)
            outgoing.flush()
            answer = _answer(pickle.load(incoming), shard, rank)


main()
