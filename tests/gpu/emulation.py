"""Makes Triton's interpreter quicker, and true to a GPU in bfloat16. Needs no pytest."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton.language as tl
from triton.runtime import interpreter

from antiphon.kernels.gpu import graphs
from tests.gpu.tape import Tape


@contextmanager
def quickened():
    """It patches the whole language at each call, and works out overflow checks that it never makes."""
    patch_language, patch_tensor, seen = interpreter._patch_lang, interpreter._patch_lang_tensor, set()
    builder = interpreter.interpreter_builder

    def patch_once(function):
        if function.__module__ not in seen:
            seen.add(function.__module__)
            patch_language(function)
        return SimpleNamespace(restore=lambda: None)

    def mend_loop_bounds(tensor, scope):
        """Triton 3.6 reads them in a way that NumPy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    with (
        patch.multiple(interpreter, _patch_lang=patch_once, _patch_lang_tensor=mend_loop_bounds),
        patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
    ):
        yield


def true_bfloat16():
    """The interpreter multiplies matrices of bfloat16 as integers, and truncates where a GPU rounds."""
    builder = interpreter.interpreter_builder
    dot = builder.create_dot

    def widen(operand):
        return builder.create_fp_ext(operand, tl.float32) if operand.dtype.scalar == tl.bfloat16 else operand

    def narrow(source, target):
        assert target.scalar == tl.bfloat16
        bits = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(bits, tl.bfloat16)

    return patch.multiple(
        builder, create_dot=lambda a, b, *rest: dot(widen(a), widen(b), *rest), create_fp_trunc=narrow
    )


@contextmanager
def emulated_gpu():
    """Graphs are taped, and only short ones, since each is run twice to record it."""
    with quickened(), true_bfloat16(), patch.multiple(graphs, Recorder=Tape, _HEIGHTS=[1, 2]):
        yield
