"""The products as they are written for other processors, run on this processor against their references.

Each dot-product intrinsic becomes plain IR that follows its maker's definition.
"""

import copy
from itertools import product

import pytest
import torch

from antiphon.kernels.cpu.backend import CpuBackend
from antiphon.kernels.llvm import bytewise, machine
from antiphon.kernels.llvm import int4 as int4_kernels
from antiphon.kernels.llvm.emit import emit_kernel
from antiphon.kernels.llvm.target import CpuTarget
from antiphon.kernels.llvm.values import I8, I32, Value, vector
from antiphon.kernels.packing import Int4Codes, pack
from antiphon.kernels.weights import Experts
from tests.kernels.test_kernels import HOST, assert_matches_reference, int4, randn

# Lanes of the sum, and how the first factor's bytes widen. The second's are signed in all three.
DEFINITIONS = {
    "llvm.x86.avx512.vpdpbusd.256": (8, "zext"),
    "llvm.x86.avx512.vpdpbusd.512": (16, "zext"),
    "llvm.aarch64.neon.sdot.v4i32.v16i8": (4, "sext"),
}
TARGETS = {
    "avx-vnni": CpuTarget("x86_64-unknown-linux-gnu", "alderlake", "+avx,+avx2,+f16c,+avxvnni"),
    "avx512-vnni": CpuTarget("x86_64-unknown-linux-gnu", "znver4", "+avx2,+f16c,+avx512bw,+avx512vnni"),
    "arm": CpuTarget("arm64-apple-darwin", "apple-m1", ""),
    "older arm": CpuTarget("aarch64-unknown-linux-gnu", "cortex-a72", ""),
}
if HOST.has("avx512vnni"):  # Its own products need no stand-in, and never use the older instructions.
    del TARGETS["avx512-vnni"]
    TARGETS["avx512"] = CpuTarget(HOST.triple, "skylake-avx512", "+avx2,+f16c,+avx512bw")


def dot_product(builder, name, result, total, first, second):
    """Lane n gains the products of bytes 4n to 4n + 3. Nothing saturates."""
    lanes, widen = DEFINITIONS[name]
    assert result == total.type == vector(I32, lanes)
    first, second = (Value(builder, each).reinterpret(I8, 4 * lanes) for each in (first, second))
    products = second.to(I32) * Value(builder, getattr(builder, widen)(first.raw, vector(I32, 4 * lanes)))
    return sum((products.pick(range(at, 4 * lanes, 4)) for at in range(4)), Value(builder, total))


@pytest.fixture(scope="module", params=TARGETS)
def other(request):
    """A backend with that processor's products."""
    target, backend = TARGETS[request.param], CpuBackend(3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bytewise, "intrinsic", dot_product)
        patch.setattr(machine, "KERNELS", (bytewise.quantize_blocks, int4_kernels.matmul4))
        kernels = machine._kernels_for(target)
        patch.setattr(machine, "_kernels_for", lambda _: kernels)
        patch.setattr(machine, "emit_kernel", lambda module, kernel, _: emit_kernel(module, kernel, target))
        module, compiler = machine.build(HOST)
        patch.setattr(machine, "_object_code", lambda _: compiler.emit_object(module))
        products = machine.Machine(HOST, 1)
    backend._machine = copy.copy(backend._machine)
    backend._machine.target = target
    backend._machine.addresses = backend._machine.addresses | products.addresses
    yield backend  # Yielded, so that `products` and its code stay alive.


def test_linear_layers(other):
    for rows, (inputs, outputs, group) in product((1, 2, 7, 101), [(5, 3, 32), (70, 40, 64), (300, 97, 128)]):
        weight, bias = randn(outputs, inputs), randn(outputs)
        x = (randn(rows, inputs) * 60).round().clamp(-127, 127)  # Eight bits hold these exactly.
        x[:, ::32] = -127
        x *= 2.0 ** (randn(rows, 10).round() - 7).repeat_interleave(32, dim=1)[:, :inputs]
        for linear, tolerance in (int4(other, weight, bias, group), 1e-5), (other.linear(weight, bias), 1e-4):
            assert_matches_reference(
                other, lambda ops, x, w=linear: ops.linear(x, w, ops.linear(x, w)), x, None, tolerance
            )


def test_the_largest_sums(other):
    codes = Int4Codes(torch.full((3, 256), 15), torch.zeros(3, 2), torch.ones(3, 2), 128)
    x = torch.tensor([[1.0], [-1.0], [0.0]]).expand(3, 256)
    for linear in pack([codes], 1, None, other.allocate, 4), other.linear(torch.ones(3, 256)):
        assert_matches_reference(other, lambda ops, x, linear=linear: ops.linear(x, linear), x)


def test_experts_match_this_processors_and_ignore_their_batch(other):
    gate_up, down = (int4(other, randn(4, *shape) / 9, group=128) for shape in ((90, 150), (150, 45)))
    experts, x = Experts(randn(4, 150) / 4, gate_up, down, 2, True), randn(230, 150)
    theirs, ours = (
        each.compile(lambda ops, x: ops.experts(x, experts, x)) for each in (other, CpuBackend(3))
    )
    assert torch.equal(theirs(x), ours(x))
    assert torch.equal(theirs(x)[-1:], theirs(x[-1:]))
