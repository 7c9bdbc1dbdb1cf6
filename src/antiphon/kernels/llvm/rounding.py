"""Rounds and packs weights. A task is one panel, and a vector holds one input of its columns."""

from antiphon.kernels.llvm.emit import Emitter
from antiphon.kernels.llvm.rowwise import ROUNDER
from antiphon.kernels.llvm.values import F32, I16, I32, LANES, Floats, Int, Shorts, Value
from antiphon.kernels.weights import GROUP, NIBBLE_SHIFTS, PANEL, SCALE_FLOOR

# How many steps a group's range may be cut into. More than 15 clips its ends, and rounds the rest finely.
_SPANS = ((14.2, 14.6, 15.0, 15.4), (15.8, 16.3, 16.9, 17.6))


def _nearest(x: Value) -> Value:
    return x + ROUNDER - ROUNDER


def _code(level: Value) -> Value:
    return (level + ROUNDER).reinterpret(I32)


def _read_group(
    emit: Emitter, columns: Floats, source: Shorts, is_wide: Value, inputs: Value, left: Value
) -> None:
    """Transposes up to GROUP of the `left` inputs of PANEL rows, in float32 if `is_wide` or else bfloat16."""
    for at in emit.range(0, GROUP, LANES):
        square = columns + at * PANEL
        for row in emit.range(0, PANEL):
            square[row * LANES] = emit.number(0.0, LANES)
            with emit.when((at < left) & (is_wide > 0)):
                square[row * LANES] = source.load((row * inputs + at) * 2, LANES, F32)
            with emit.when((at < left) & is_wide.equals(0)):
                square[row * LANES] = (source.load(row * inputs + at).to(I32) << 16).reinterpret(F32)
        for _ in emit.range(0, 4):  # Four perfect shuffles transpose sixteen vectors.
            rows = [square.load(row * LANES) for row in range(PANEL)]
            for line in range(PANEL):
                lanes = [line % 2 * 8 + lane // 2 + lane % 2 * LANES for lane in range(LANES)]
                square[line * LANES] = rows[line // 2].pick(lanes, rows[line // 2 + 8])


def _to_8_bits(emit: Emitter, columns: Floats, count: Value, values: Shorts, scale_out: Floats) -> None:
    peak = emit.variable(0.0, PANEL)
    for at in emit.range(0, count):
        peak.value = peak.value.max(abs(columns.load(at * PANEL)))
    scale_out[0] = scale = peak.value / 127.0
    for at in emit.range(0, count, 2):
        low, high = (_code(columns.load((at + each) * PANEL) / scale.max(1e-30)) for each in range(2))
        values[at // 2 * PANEL] = (low & 255) + (high << 8)


def _best_grid(emit: Emitter, columns: Floats, count: Value) -> tuple[Value, Value]:
    """Of a few steps and zeros, those that leave the least squared error."""
    low, high, best, best_step, best_zero = (emit.variable(0.0, PANEL) for _ in range(5))
    for at in emit.range(0, count):
        weight = columns.load(at * PANEL)
        low.value, high.value = low.value.min(weight), high.value.max(weight)
    for spans in _SPANS:
        factors = [span / (high.value - low.value).max(1e-12) for span in spans]
        zeros = [
            _nearest((high.value + low.value).fma(each * -0.5, 7.5)).max(0.0).min(15.0) for each in factors
        ]
        overlaps, energies = ([emit.variable(0.0, PANEL) for _ in spans] for _ in range(2))
        for at in emit.range(0, count):
            weight = columns.load(at * PANEL)
            for factor, zero, overlap, energy in zip(factors, zeros, overlaps, energies, strict=True):
                level = _nearest(weight.fma(factor, zero)).max(0.0).min(15.0) - zero
                overlap.value, energy.value = level.fma(weight, overlap.value), level.fma(level, energy.value)
        for zero, overlap, energy in zip(zeros, overlaps, energies, strict=True):
            step = overlap.value / energy.value.max(1.0)  # The best one for these levels
            is_better = step * overlap.value > best.value
            for kept, new in ((best, step * overlap.value), (best_step, step), (best_zero, zero)):
                kept.value = is_better.select(new, kept.value)
    return best_step.value, best_zero.value


def _to_4_bits(
    emit: Emitter, columns: Floats, count: Value, words: Floats, scale_out: Shorts, are_codes: Value
) -> None:
    factor, zero = emit.variable(1.0, PANEL), emit.variable(0.0, PANEL)
    with emit.when(are_codes.equals(0)):
        step, zero.value = _best_grid(emit, columns, count)
        bfloat16 = (step.max(2.0**-27).min(31.0).reinterpret(I32) + 0x8000) >> 16
        scale_out[0] = (((bfloat16 - SCALE_FLOOR) << 4) + (_code(zero.value) & 15)).to(I16)
        factor.value = 1.0 / (bfloat16 << 16).reinterpret(F32)
    for at in emit.range(0, count, 8):
        word = emit.number(0, PANEL).to(I32)
        for each, shift in enumerate(NIBBLE_SHIFTS):
            level = columns.load((at + each) * PANEL).fma(factor.value, zero.value).max(0.0).min(15.0)
            word += (_code(level) & 15) << shift
        words[at // 8 * PANEL] = word.reinterpret(F32)


def round_weights(
    emit: Emitter, task: Value, source: Shorts, is_wide: Int, inputs: Int, are_codes: Int,
    bits: Int, group: Int, depth: Int, values: Shorts, scales: Shorts,
) -> None:  # fmt: skip
    """`inputs` is a multiple of LANES. If the source holds 4-bit codes, their scales are in place already."""
    columns, groups = emit.scratch(Floats, GROUP * PANEL), depth.ceil_div(group)
    for start in emit.range(0, depth, GROUP):
        place = (task * PANEL * inputs + start) << is_wide
        _read_group(emit, columns, source + place, is_wide, inputs, inputs - start)
        for at in emit.range(start, (start + GROUP).min(depth), group):
            part, index = columns + (at - start) * PANEL, (task * groups + at // group) * PANEL
            target = values + (task * depth + at) * PANEL * bits // 16
            with emit.when(bits.equals(8)):
                _to_8_bits(
                    emit, part, group.min(depth - at), target, Floats(emit.builder, scales.raw) + index
                )
            with emit.when(bits.equals(4)):
                _to_4_bits(emit, part, group, Floats(emit.builder, target.raw), scales + index, are_codes)
