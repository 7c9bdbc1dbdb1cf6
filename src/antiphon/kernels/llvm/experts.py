"""Routing rows to experts and back. Each row takes `top_k` slots, sorted by expert."""

from antiphon.kernels.llvm.emit import Emitter
from antiphon.kernels.llvm.rowwise import exp, task_rows
from antiphon.kernels.llvm.values import Floats, Int, Ints, Value


def _dot(emit: Emitter, left: Floats, right: Floats, width: Value) -> Value:
    return emit.reduce(width, lambda *at: left.load(*at) * right.load(*at), Value.__add__)


def route(
    emit: Emitter, task: Value, rows: Int, x: Floats, stride: Int, width: Int, router: Floats,
    experts: Int, top_k: Int, renormalise: Int, chosen: Ints, shares: Floats,
) -> None:  # fmt: skip
    odds = emit.scratch(Floats, experts)
    for row in task_rows(emit, task, rows):
        peak = emit.variable(-1e30)
        for expert in emit.range(0, experts):
            odds[expert] = _dot(emit, x + row * stride, router + expert * width, width)
            peak.value = peak.value.max(odds[expert])
        for at, lanes in emit.sweep(experts):
            odds[at] = exp(odds.load(at, lanes) - peak.value)
        everything, taken = emit.reduce(experts, odds.load, Value.__add__), emit.variable(0.0)
        for choice in emit.range(row * top_k, (row + 1) * top_k):
            best = emit.variable(0)
            for expert in emit.range(1, experts):
                best.value = (odds[expert] > odds[best.value]).select(expert, best.value)
            chosen[choice], shares[choice] = best.value, odds[best.value]
            taken.value += odds[best.value]
            odds[best.value] = -1.0
        for choice in emit.range(row * top_k, (row + 1) * top_k):
            shares[choice] /= (renormalise > 0).select(taken.value, everything)


def gate(
    emit: Emitter, task: Value, rows: Int, x: Floats, stride: Int, width: Int,
    by: Floats, by_stride: Int, by_width: Int, weight: Floats,
) -> None:  # fmt: skip
    for row in task_rows(emit, task, rows):
        share = 1.0 / (exp(_dot(emit, by + row * by_stride, weight, by_width) * -1.0) + 1.0)
        for at, lanes in emit.sweep(width):
            x[row * stride + at] = x.load(row * stride + at, lanes) * share


def sort_by_expert(
    emit: Emitter, task: Value, rows: Int, chosen: Ints, experts: Int, top_k: Int,
    expert_starts: Ints, slot_rows: Ints, choice_slots: Ints,
) -> None:  # fmt: skip
    """A counting sort, in one task."""
    cursors = emit.scratch(Ints, experts)
    for expert in emit.range(0, experts + 1):
        expert_starts[expert] = 0
    for choice in emit.range(0, rows * top_k):
        expert_starts[chosen[choice] + 1] += 1
    for expert in emit.range(0, experts):
        cursors[expert] = expert_starts[expert]
        expert_starts[expert + 1] += expert_starts[expert]
    for choice in emit.range(0, rows * top_k):
        slot = cursors[chosen[choice]]
        cursors[chosen[choice]] = slot + 1
        slot_rows[slot], choice_slots[choice] = choice // top_k, slot


def combine(
    emit: Emitter, task: Value, rows: Int, outputs: Floats, residual: Floats, out: Floats, stride: Int,
    width: Int, top_k: Int, choice_slots: Ints, shares: Floats,
) -> None:  # fmt: skip
    for row in task_rows(emit, task, rows):
        for at, lanes in emit.sweep(width):
            total = emit.variable(residual.load(row * stride + at, lanes))
            for choice in emit.range(row * top_k, (row + 1) * top_k):
                output = outputs.load(choice_slots[choice] * stride + at, lanes)
                total.value = output.fma(shares[choice], total.value)
            out[row * stride + at] = total.value
