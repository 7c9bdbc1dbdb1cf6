"""The float32 kernels of vocoders and autoencoders, against their torch references."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.test_kernels import TWIN, any_cpu, few, randn  # noqa: F401

CHANNELS = st.integers(1, 40) | st.sampled_from([64, 96, 150])
AXES, STORED = st.integers(1, 2), st.sampled_from([torch.float32, torch.bfloat16])


@pytest.fixture(scope="module")
def floats(any_cpu):  # noqa: F811
    return any_cpu.unquantised()


def signal(channels, length, axes):
    return randn(2, channels, 9 * length) if axes == 1 else randn(1, channels, length, length + 1)


def assert_matches_reference(floats, make, x, tolerance=1e-5):
    actual, expected = (make(backend.filters)(x) for backend in (floats, TWIN))
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max().item())


@few
@given(CHANNELS, CHANNELS, AXES, STORED, st.sampled_from([1, 2, 3, 7, 11]), *[st.integers(1, 3)] * 3)
def test_convolution(floats, inputs, outputs, axes, stored, side, stride, dilation, length):
    side = side if axes == 1 else min(side, 3)
    weight, bias = randn(outputs, inputs, *[side] * axes).to(stored), randn(outputs)
    x = signal(inputs, side * dilation + length, axes)
    assert_matches_reference(
        floats, lambda filters: filters.convolution(weight, bias, stride, length - 1, dilation), x
    )


@few
@given(
    CHANNELS,
    CHANNELS,
    AXES,
    STORED,
    st.sampled_from([(2, 2, 0), (4, 2, 1), (6, 3, 3), (11, 5, 3), (7, 3, 2)]),
)
def test_transposed_convolution(floats, inputs, outputs, axes, stored, shape):
    side, *others = shape
    weight, bias = randn(inputs, outputs, *[side] * axes).to(stored), randn(outputs)
    assert_matches_reference(
        floats, lambda filters: filters.transposed(weight, bias, *others), signal(inputs, 3, axes)
    )


@few
@given(CHANNELS, CHANNELS, STORED, st.integers(1, 30) | st.just(401))
def test_linear(floats, inputs, outputs, stored, rows):
    weight, bias, residual = randn(outputs, inputs).to(stored), randn(outputs), randn(rows, outputs)
    linear = floats.linear(weight, bias)
    actual, expected = (
        backend.compile(lambda ops, x: ops.linear(x, linear, residual))(randn(rows, inputs))
        for backend in (floats, TWIN)
    )
    assert torch.equal(linear.matrix(0), weight)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("largest_rate", [1, 1000])
def test_snake(floats, largest_rate):
    rate, gain = torch.linspace(0, largest_rate, 37), randn(37)
    assert_matches_reference(floats, lambda filters: filters.snake(rate, gain), signal(37, 30, 1), 1e-6)


@pytest.mark.parametrize("silu", [False, True])
def test_group_norm_far_from_zero(floats, silu):
    x = signal(36, 13, 2) + 30 + randn(36, 1, 1)
    assert_matches_reference(
        floats, lambda filters: filters.group_norm(randn(36), -randn(36), 12, 1e-6, silu), x
    )


def test_the_wrong_width_is_refused_and_not_read(floats):
    with pytest.raises(ValueError, match="8 channels"):
        floats.filters.convolution(randn(4, 8, 3), randn(4))(randn(1, 5, 20))
