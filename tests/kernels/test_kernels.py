"""Each native kernel against its reference, for this processor, for AVX2, and with no vector extensions."""

from dataclasses import replace
from itertools import product
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from antiphon.kernels.cpu.backend import CpuBackend
from antiphon.kernels.llvm import int4 as int4_kernels
from antiphon.kernels.llvm import machine
from antiphon.kernels.llvm.target import CpuTarget
from antiphon.kernels.ops import private_store
from antiphon.kernels.packing import Int4Codes, pack
from antiphon.kernels.paged import Layout, Run, pages_for
from antiphon.kernels.reference import TorchBackend, TorchOps
from antiphon.kernels.weights import BLOCK, GROUP, Experts, Norm
from benchmarks.gpu.layouts import bidirectional

TWIN = TorchBackend(torch.device("cpu"), torch.float32)
ROWS, WIDTHS = st.integers(1, 30) | st.just(101), st.integers(1, 70) | st.sampled_from([128, 300])
few = settings(max_examples=30)


HOST = CpuTarget.host()
TARGETS = {"host": HOST, "portable": replace(HOST, cpu="generic", features="")}
AVX2 = CpuTarget(HOST.triple, "haswell", "+avx,+avx2,+f16c,+fma")
# Its int8 products take 16-bit activations, whose rounding is too fine to matter.
WIDE = HOST if not HOST.has_byte_dot else AVX2 if HOST.is_x86 else TARGETS["portable"]


@pytest.fixture(scope="module", params=TARGETS)
def cpu(request):
    return CpuBackend(3, TARGETS[request.param])


@pytest.fixture(scope="module", params=[*TARGETS, *["avx2"] * HOST.has("avx512bw")])
def any_cpu(request):
    """The products have code of their own for AVX2."""
    return CpuBackend(3, TARGETS.get(request.param, AVX2))


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def in_bytes(x):
    """Each block of inputs on 255 levels. Like a fused multiply-add, float64 rounds the product only once."""
    peak = torch.cat([part.abs().amax(1, keepdim=True).expand_as(part) for part in x.split(BLOCK, dim=1)], 1)
    factor = torch.tensor(127.0) / peak.clamp_min(1e-20)
    return (x.double() * factor).round().float() / factor


def assert_matches_reference(cpu, network, x, layout=None, tolerance=1e-5):
    def rounding(ops, x, linear, *arguments, multiply=TorchOps.linear, **named):
        if isinstance(cpu, CpuBackend) and (linear.bits == 4 or cpu._machine.target.has_byte_dot):
            x = in_bytes(x)
        return multiply(ops, x, linear, *arguments, **named)

    with patch.object(TorchOps, "linear", rounding):
        expected = TWIN.compile(network)(x.clone(), layout)
    scale = max(1.0, float(expected.abs().max()))
    torch.testing.assert_close(cpu.compile(network)(x, layout), expected, rtol=0, atol=tolerance * scale)


@few
@given(ROWS, WIDTHS, WIDTHS, st.booleans())
def test_linear(any_cpu, rows, inputs, outputs, biased):
    linear = any_cpu.linear(randn(outputs, inputs), randn(outputs) if biased else None)

    def network(ops, x):
        return ops.linear(x, linear, ops.linear(x, linear))

    assert_matches_reference(any_cpu, network, randn(rows, inputs), tolerance=1e-4)


def test_an_outlier_coarsens_only_its_own_block(any_cpu):
    weight, x = randn(40, 4 * BLOCK), randn(9, 4 * BLOCK)
    weight[:, :BLOCK], x[:, 0] = 0, 100
    linear = any_cpu.linear(weight)
    y, exact = any_cpu.compile(lambda ops, x: ops.linear(x, linear))(x), x @ linear.matrix(0).T
    assert (y - exact).norm() < 0.01 * exact.norm()


def test_groups_of_zeros_or_of_far_other_sizes_leave_their_neighbours_products_alone(any_cpu):
    sizes = torch.tensor(list(product([0, 1e-30, 1e-6, 1, 1e4], repeat=3)))
    linear = any_cpu.linear(randn(len(sizes), 3 * GROUP) * sizes.repeat_interleave(GROUP, dim=1))
    x, weight = 1000 * randn(5, 3 * GROUP), linear.matrix(0)
    y = any_cpu.compile(lambda ops, x: ops.linear(x, linear))(x)
    assert ((y - x @ weight.T).abs() <= 0.005 * x.abs() @ weight.abs().T + 1e-7).all()


def test_a_rows_product_is_the_same_in_a_tile_of_any_height(any_cpu):
    linear, x = any_cpu.linear(randn(50, 300)), randn(110, 300)
    run = any_cpu.compile(lambda ops, x: ops.linear(x, linear))
    whole = run(x)
    assert all(torch.equal(run(x[-rows:]), whole[-rows:]) for rows in range(1, 14))


def int4(backend, weight, bias=None, group=32):
    weight = weight.reshape(-1, *weight.shape[-2:])
    return pack(weight, len(weight), bias, backend.allocate, 4, group)


@few
@given(ROWS, WIDTHS, WIDTHS, st.booleans(), st.sampled_from([32, 64, 128]))
def test_int4_linear(any_cpu, rows, inputs, outputs, biased, group):
    linear = int4(any_cpu, randn(outputs, inputs), randn(outputs) if biased else None, group)
    # Eight bits hold these exactly, with another scale in each block.
    x = (randn(rows, inputs) * 40).round().clamp(-127, 127)
    x[:, ::32] = 127
    x *= 2.0 ** (randn(rows, 10).round() - 7).repeat_interleave(32, dim=1)[:, :inputs]
    assert_matches_reference(any_cpu, lambda ops, x: ops.linear(x, linear, ops.linear(x, linear)), x)


def test_the_largest_int4_sums_do_not_overflow(any_cpu):
    codes = Int4Codes(torch.full((3, 256), 15), torch.zeros(3, 2), torch.ones(3, 2), 128)
    linear = pack([codes], 1, None, any_cpu.allocate, 4)
    x = torch.tensor([[1.0], [-1.0], [0.0]]).expand(3, 256)
    assert (linear.matrix(0) == 15).all()
    assert_matches_reference(any_cpu, lambda ops, x: ops.linear(x, linear), x)


@pytest.mark.parametrize("rows", [1, 7, 230])  # The last gives an expert more than a block of rows.
@pytest.mark.parametrize("bits", [4, 8])
def test_experts_match_their_reference_and_ignore_their_batch(any_cpu, rows, bits):
    shapes = (4, 90, 150), (4, 150, 45)
    gate_up, down = (pack(randn(*shape) / 9, 4, None, any_cpu.allocate, bits, 128) for shape in shapes)
    experts, x = Experts(randn(4, 150) / 4, gate_up, down, 2, True), randn(rows, 150)

    def network(ops, x):
        return ops.experts(x, experts, x)

    assert_matches_reference(any_cpu, network, x, tolerance=2e-3)  # A near tie may round either way.
    run = any_cpu.compile(network)
    assert torch.equal(run(x)[-1:], run(x[-1:]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("size", [1e-4, 1, 40])
def test_int4_rounds_more_finely_than_a_grid_from_each_groups_ends(dtype, size):
    weight = (randn(37, 320) * size).to(dtype)
    weight[0], weight[1] = 0, weight[1].abs()
    groups = weight.float().unflatten(1, (-1, 32))
    low, high = groups.amin(2, keepdim=True).clamp_max(0), groups.amax(2, keepdim=True).clamp_min(0)
    step = (high - low).clamp_min(1e-30) / 15
    plain = ((groups / step).round() * step).flatten(1)
    ours = int4(TWIN, weight).matrix(0)
    assert (ours - weight).norm() < 0.97 * (plain - weight).norm()
    assert not ours[0].any()


def test_programs_share_their_working_memory_and_not_their_results(cpu):
    first, second = (cpu.compile(lambda ops, x, n=n: ops.gelu(x, tanh=n)) for n in (True, False))
    x = randn(3, 20)
    before = first(x)
    second(-x)
    assert np.shares_memory(first._input, second._input)
    assert torch.equal(before, first(x))


def test_the_largest_sums_do_not_overflow(cpu):
    linear = cpu.linear(torch.ones(3, 20_000))
    y = cpu.compile(lambda ops, x: ops.linear(x, linear))(
        torch.tensor([[1.0], [-1.0], [0.0]]).expand(3, 20_000)
    )
    torch.testing.assert_close(y[:, 0], torch.tensor([20_000.0, -20_000.0, 0.0]), rtol=1e-5, atol=0)


def test_quantising_keeps_each_weight_within_half_a_step_of_its_group(cpu):
    weight = randn(37, 300)
    weight[:, 0] = 50
    error = (cpu.linear(weight).matrix(0) - weight).abs()
    assert error[:, :128].max() <= 50 / 254 + 1e-6
    assert error[:, 128:].max() <= weight[:, 128:].abs().max() / 254 + 1e-6


@few
@given(ROWS, WIDTHS, st.booleans())
def test_norm(cpu, rows, width, centred):
    norm = Norm(randn(width), randn(1, width)[0] if centred else None, 1e-2)
    assert_matches_reference(cpu, lambda ops, x: ops.norm(x, norm), randn(rows, width) + 1)


@few
@given(ROWS, WIDTHS, st.sampled_from([1, 5, 300]))
def test_activations(cpu, rows, width, size):
    x = randn(rows, 2 * width) * size
    assert_matches_reference(cpu, lambda ops, x: ops.gated_silu(x), x)
    assert_matches_reference(cpu, lambda ops, x: ops.gelu(x, tanh=True), x)
    assert_matches_reference(cpu, lambda ops, x: ops.gelu(x, tanh=False), x)


@few
@given(ROWS, st.integers(1, 4), st.integers(1, 40), st.booleans())
def test_rotate(cpu, rows, heads, half, normed):
    size, layout = 2 * half, bidirectional([rows])
    layout.rotation = randn(rows, size)
    norm = Norm(randn(size), None, 1e-6) if normed else None
    assert_matches_reference(
        cpu, lambda ops, x: ops.rotate(x, 3, heads, size, norm), randn(rows, heads * size + 5), layout
    )


@few
@given(ROWS, WIDTHS, WIDTHS)
def test_gate(cpu, rows, width, outputs):
    linear, weight = cpu.linear(randn(outputs, width)), randn(1, width)
    assert_matches_reference(
        cpu, lambda ops, x: ops.gate(ops.linear(x, linear), x, weight), randn(rows, width), tolerance=1e-4
    )


@few
@given(ROWS, WIDTHS, st.integers(1, 20), st.integers(1, 4), st.booleans())
def test_experts(cpu, rows, width, count, top_k, renormalise):
    if cpu._machine.target.has_byte_dot:  # Among so many hidden values, a near tie would round either way.
        cpu = CpuBackend(3, WIDE)
    gate_up, down = cpu.linear(randn(count, 42, width)), cpu.linear(randn(count, width, 21))
    experts = Experts(randn(count, width) / 4, gate_up, down, min(top_k, count), renormalise)
    assert_matches_reference(
        cpu, lambda ops, x: ops.experts(x, experts, x), randn(rows, width), tolerance=3e-4
    )


@few
@given(
    st.lists(st.integers(2, 40) | st.just(290), min_size=1, max_size=3),
    st.sampled_from([(1, 1), (4, 4), (6, 2), (7, 1)]),
    st.sampled_from([2, 10, 64, 72]),
    st.sampled_from([{}, {"window": 5}, {"window": 140}, {"memory": True}]),
)
def test_attention(cpu, lengths, heads, size, mode):
    queries, keys = heads
    pages = np.random.default_rng(0).permutation(60).tolist()
    runs = [Run(pages[20 * index :][: pages_for(length)], 0, length) for index, length in enumerate(lengths)]
    stop = np.concatenate([np.arange(1, length + 1) for length in lengths])
    layout = Layout(runs, np.maximum(stop // 3, 1) if "memory" in mode else stop // 3, stop)
    store = private_store(cpu, 2, 60, keys, size)

    def network(ops, x):
        store.keys.fill_(torch.nan)  # What a page's last holder left there must not matter.
        store.values.fill_(torch.nan)
        ops.store(x, queries * size, store, 1)
        return ops.attend(x, queries, store, 1, **mode)

    assert_matches_reference(cpu, network, 2 * randn(sum(lengths), (queries + 2 * keys) * size), layout)


@pytest.mark.parametrize("mode", [{}, {"window": 600}, {"window": 5}, {"memory": True}], ids=str)
@pytest.mark.parametrize(("queries", "keys", "size"), [(6, 2, 64), (5, 1, 72)])
def test_a_long_decode_shared_between_threads_equals_its_prefill(any_cpu, queries, keys, size, mode):
    pages, store = (
        np.random.default_rng(0).permutation(110).tolist(),
        private_store(any_cpu, 1, 110, keys, size),
    )
    store.keys.copy_(3 * randn(*store.keys.shape))
    store.values.copy_(randn(*store.values.shape).flip(1))

    def network(ops, x):
        return ops.attend(x, queries, store, 0, **mode)

    def layout_of(runs):
        stop = np.concatenate([np.arange(run.start, run.start + run.rows) + 1 for run in runs])
        return Layout(runs, stop // 2, stop)

    x, run = randn(20, queries * size), any_cpu.compile(network)
    prefill = layout_of([Run(pages, 1525, 20)])  # It crosses into a fourth segment.
    assert_matches_reference(any_cpu, network, x, prefill)
    for rows in (20, 100):  # The second has more segments than are shared out.
        decodes = layout_of([Run(pages, 1525 + row % 20, 1) for row in range(rows)])
        assert torch.equal(run(x.repeat(rows // 20, 1), decodes)[-20:], run(x, prefill))


@few
@given(st.integers(0, 40), st.integers(0, 40), st.integers(0, 50), st.sampled_from([2, 10, 64]))
def test_moving_and_turning_the_cache(cpu, source, target, count, size):
    pages, order = np.random.default_rng(0).permutation(6), 1 if target < source else -1
    old, new = (
        pages[at // 16] * 16 + at % 16 for at in (np.arange(count) + source, np.arange(count) + target)
    )
    stores = [private_store(backend, 2, 6, 3, size) for backend in (cpu, TWIN)]
    for backend, store in zip((cpu, TWIN), stores, strict=True):
        store.keys.copy_(randn(*store.keys.shape).half())
        store.values.copy_(-store.keys)
        backend.move(store, old[::order], new[::order])
        backend.turn(store, new[count // 3 :], randn(size))
    torch.testing.assert_close(stores[0].keys.float(), stores[1].keys, rtol=1e-3, atol=1e-5)
    assert torch.equal(stores[0].values.float(), stores[1].values)


@pytest.mark.parametrize(
    ("target", "instructions"),
    [
        (replace(AVX2, triple="x86_64-unknown-linux-gnu"), "vpmaddwd vpmaddubsw"),
        (CpuTarget("x86_64-unknown-linux-gnu", "alderlake", "+avx,+avx2,+f16c,+avxvnni"), "vpdpbusd"),
        (CpuTarget("x86_64-pc-windows-msvc", "znver4", "+avx2,+f16c,+avx512bw,+avx512vnni"), "vpdpbusd"),
        (CpuTarget("arm64-apple-darwin", "apple-m1", ""), "sdot"),
    ],
    ids=["avx2", "avx-vnni", "avx512-vnni", "neon"],
)
def test_other_processors_get_their_own_dot_products(target, instructions, monkeypatch):
    if target.is_x86 and target.register_lanes <= HOST.register_lanes:  # The others have just run.
        monkeypatch.setattr(machine, "KERNELS", (int4_kernels.matmul4,))
    module, compiler = machine.build(target)
    assembly = compiler.emit_assembly(module)
    assert all(instruction in assembly for instruction in instructions.split())
