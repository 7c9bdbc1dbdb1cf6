"""Notes Triton's launches in the place of making them, and compiles them for cards that are not here."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import patch

import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

# The most that one block may have, by compute capability: an A100, an L4 or RTX 4090, and an H100
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
_RUN = triton.JITFunction.run


@dataclass(frozen=True)
class Launch:
    """Two are equal if Triton would compile them once."""

    name: str
    facts: tuple
    kernel: object = field(compare=False)
    arguments: dict = field(compare=False)
    grid: tuple = field(compare=False)

    @property
    def kind(self):
        """Of a size that only bounds a loop or steps a pointer, this keeps only whether it has an edge."""
        grains = {"INPUTS": self.arguments.get("DEPTH"), "OUTPUTS": self.arguments.get("COLUMNS")}
        grains |= {"WIDTH": 16, "COLUMN": 16, "PAGE_STRIDE": 16, "KV_HEADS": 1, "HEADS": 1, "PAIRS_A_ROW": 1}
        grains |= {"GROUP": 2} if self.name == "_attend" else {}
        ends = ("bias", "residual") if self.name == "_linear" else ()  # These come after its loop.
        facts = ((name, fact) for name, fact in self.facts if name not in ends)
        return self.name, *(fact % grains[name] == 0 if name in grains else fact for name, fact in facts)

    def __str__(self):
        return f"{self.name}({', '.join(f'{name}={fact}' for name, fact in self.facts)})"


def one_of_each_kind(launches):
    """That with the most tensors."""
    fullest_last = sorted(launches, key=lambda each: (-str(each).count("None"), str(each)))
    return [*{each.kind: each for each in fullest_last}.values()]


def _fact(kernel, name, value):
    if isinstance(value, Tensor):
        return f"{value.dtype}{' unaligned' * bool(value.storage_offset() * value.itemsize % 16)}"
    is_constant = name.isupper() or name not in kernel.arg_names or value is None
    assert is_constant or isinstance(value, float) or name in kernel.do_not_specialize, name
    return value if is_constant else "any"


@contextmanager
def noting_launches():
    launches = []

    def note(kernel, *given, grid, warmup, **named):
        arguments = dict(zip(kernel.arg_names, given, strict=False)) | named
        facts = tuple((name, _fact(kernel, name, value)) for name, value in arguments.items())
        launches.append(Launch(kernel.__name__, facts, kernel, arguments, grid))

    with patch.object(triton.JITFunction, "run", note):
        yield launches


def compile_for(capability, launch):
    card = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with patch.object(triton.runtime.driver, "_active", card):
        return _RUN(launch.kernel, grid=launch.grid, warmup=True, **launch.arguments)


def spilled_bytes(compiled):
    """Of each thread. These kernels have no other use for a stack."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return int(re.search(r"STACK:(\d+)", usage)[1])
