"""A sequence's cached rows, taken out of one decoder and put into another."""

import numpy as np
import pytest
import torch

from antiphon.kernels.cpu.backend import CpuBackend
from antiphon.kernels.paged import Run
from antiphon.kernels.reference import TorchBackend
from tests.engine.rig import Rig
from tests.kernels.test_kernels import WIDE

BACKENDS = {
    "native": lambda: CpuBackend(2, WIDE),
    "torch": lambda: TorchBackend(torch.device("cpu"), torch.float32, quantized=True),
}


def step(decoder, pages, start, tokens):
    places = np.arange(start, start + len(tokens))
    runs = [Run(pages, start, len(tokens))]
    return decoder.forward(decoder.embed(tokens), places, runs, 0 * places, places + 1)


@pytest.mark.parametrize("source", BACKENDS)
@pytest.mark.parametrize("target", BACKENDS)
def test_rows_go_on_in_other_pages_of_any_backend(tiny_llama, source, target):
    one, other = (Rig(tiny_llama, backend=BACKENDS[name]()).decoder for name in (source, target))
    step(one, [5, 2, 9], 0, range(10, 47))
    keys, values = one.read_rows([5, 2, 9], 37)
    assert keys.shape == values.shape == (2, 37, 2, 10)
    other.write_rows([1, 7, 0], keys, values)
    got, expected = step(other, [1, 7, 0], 37, [8]), step(one, [5, 2, 9], 37, [8])
    torch.testing.assert_close(got, expected, rtol=0, atol=0 if source == target else 1e-2)
