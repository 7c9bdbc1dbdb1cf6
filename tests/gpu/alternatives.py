"""torch's own kernels in the place of ours, on a GPU or under Triton's interpreter."""

# ruff: noqa: F811

from unittest.mock import Mock

import numpy as np
import pytest
import torch

from antiphon.kernels import unmasked
from antiphon.kernels.gpu import attention
from antiphon.kernels.gpu.backend import Choices
from antiphon.kernels.ops import private_store
from antiphon.kernels.paged import Run
from antiphon.kernels.unmasked import Unmasked
from benchmarks.gpu.alternatives import by_grouped_mm
from benchmarks.gpu.layouts import bidirectional
from tests.gpu.running import check, gpu, mixture, quick_interpreter, real_bfloat16  # noqa: F401
from tests.kernels.test_kernels import randn


@pytest.fixture
def spy(monkeypatch):
    def spy(module, name):
        monkeypatch.setattr(module, name, Mock(wraps=getattr(module, name)))
        return getattr(module, name)

    return spy


@pytest.mark.parametrize(
    ("choice", "heads", "size", "is_torchs"),
    [
        ("auto", (2, 2), 72, True),
        ("auto", (1, 1), 64, False),
        ("triton", (1, 1), 72, False),
        ("torch", (4, 2), 64, True),
    ],
)
def test_an_encoders_attention(gpu, spy, choice, heads, size, is_torchs):
    gpu.choices, (queries, keys) = Choices(encoder_attention=choice), heads
    store, calls = private_store(gpu, 2, 8, keys, size), (spy(unmasked, "attend"), spy(attention, "attend"))

    def network(ops, x):
        store.keys.fill_(torch.nan)
        store.values.fill_(torch.nan)
        ops.store(x, queries * size, store, 1)
        return ops.attend(x, queries, store, 1)

    check(gpu, network, 2 * randn(89, (queries + 2 * keys) * size), bidirectional([3, 70, 16]))
    assert [each.called for each in calls] == [is_torchs, not is_torchs]

    some_rows = Unmasked([Run(range(1, 6), 20, 30)], np.zeros(30, np.int64), np.full(30, 70))
    check(gpu, lambda ops, x: ops.attend(x, queries, store, 1), randn(30, queries * size), some_rows)


@pytest.mark.parametrize(
    ("rows", "count", "top_k", "renormalise"), [(1, 20, 3, True), (2, 1, 1, False), (19, 6, 2, False)]
)
def test_experts_by_grouped_mm(gpu, spy, rows, count, top_k, renormalise):
    gpu.choices = Choices(multiply_experts=by_grouped_mm)
    grouped_mm = spy(torch.nn.functional, "grouped_mm")
    experts, x = mixture(gpu, 40, 24, count, top_k, renormalise), randn(rows, 40)
    x[:, :count] = randn(rows, count).argsort() / 4  # No ties, which torch breaks in no stated order
    check(gpu, lambda ops, x: ops.experts(x, experts, x / 8), x)
    assert grouped_mm.call_count == 2
