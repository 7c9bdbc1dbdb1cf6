"""What a CUDA graph does, on a CPU: it repeats launches on fixed memory, and runs no Python again."""

from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

aten = torch.ops.aten
# These read a value back to the host, or bring one from it. A recording can do neither.
CROSSING = {aten._local_scalar_dense, aten.nonzero, aten._unique2, aten.lift_fresh}


class _Recording(TorchDispatchMode):
    def __init__(self, launches):
        super().__init__()
        self.launches = launches

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.overloadpacket not in CROSSING, operation
        launch = partial(operation, *args, **kwargs or {})
        results = launch()
        if operation._schema.is_mutable:
            self.launches.append(launch)
        elif "empty" in operation.__name__:
            if not results.is_floating_point():  # No kernel fills them yet, and torch may index with them.
                results.zero_()
        elif not operation.is_view:
            self.launches.append(partial(_repeat_into, tree_leaves(results), launch))
        return results


def _repeat_into(targets, launch):
    for target, result in zip(targets, tree_leaves(launch()), strict=True):
        target.copy_(result)


class Tape:
    def __init__(self, device):
        pass

    def record(self, run):
        launches, launch_kernel = [], InterpretedFunction.run

        def note_kernel(*args, **kwargs):
            launches.append(partial(launch_kernel, *args, **kwargs))

        run()
        with patch.object(InterpretedFunction, "run", note_kernel), _Recording(launches):
            outputs = run()
        for output in outputs:
            output.zero_()  # A recording computes nothing.
        return outputs, lambda: [launch() for launch in launches]
