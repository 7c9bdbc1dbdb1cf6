"""Turns a network's operations into a table of kernel calls."""

import functools
import struct

import numpy as np
import torch
from torch import Tensor

from antiphon.kernels.llvm import attention, bytewise, int4, matmul, rowwise, softmax
from antiphon.kernels.llvm import experts as routing
from antiphon.kernels.llvm.buffers import Buffer, Buffers, Scratch
from antiphon.kernels.llvm.emit import STEP_FIELDS, Kernel, recorded_parameters
from antiphon.kernels.llvm.machine import ROW_WORDS, Machine
from antiphon.kernels.paged import Indices, KvStore
from antiphon.kernels.weights import BLOCK, GROUP, Experts, Linear, Norm, PackedLinear, round_up

_parameters = functools.cache(recorded_parameters)


Argument = Buffer | Tensor | int | float | None


def _word(argument: Argument) -> int:
    if isinstance(argument, Buffer):
        argument = argument.memory
    if isinstance(argument, Tensor):
        return argument.data_ptr()
    if isinstance(argument, float):
        return struct.unpack("i", struct.pack("f", argument))[0]
    return int(argument or 0)


def _norm_arguments(norm: Norm | None) -> dict[str, Argument]:
    if norm is None:
        return {"weight": None, "bias": None, "eps": None}
    return {"weight": norm.weight, "bias": norm.bias, "eps": float(norm.eps)}


class CallRecorder:
    def __init__(self, machine: Machine, capacity: int, scratch: Scratch) -> None:
        self._machine = machine
        self.buffer = Buffers(capacity, scratch).take
        self._rows: list[list[int]] = []
        self.referenced: list[Tensor] = []  # The table holds bare addresses into these.

    def table(self) -> Indices:
        return np.array([row + [0] * (ROW_WORDS - len(row)) for row in self._rows], dtype=np.int64)

    def call(
        self, kernel: Kernel, split: tuple[str, int, int] | None = None, /, **arguments: Argument
    ) -> None:
        """`split` counts the tasks: a step field, divided by one number and multiplied by another."""
        field, divisor, multiplier = split or ("rows", rowwise.ROWS_PER_TASK, 1)
        words = [_word(arguments[name]) for name in _parameters(kernel)]
        self._rows.append(
            [self._machine.addresses[kernel], STEP_FIELDS.index(field), divisor, multiplier, *words]
        )
        for argument in arguments.values():
            if isinstance(argument, Buffer | Tensor):
                self.referenced.append(argument.memory if isinstance(argument, Buffer) else argument)

    def columns_from(self, x: Buffer, column: int) -> Buffer:
        return Buffer(x.memory[:, column:], x.width - column, x.fan)

    def norm(self, x: Buffer, norm: Norm) -> Buffer:
        out = self.buffer(x.width)
        assert out.stride == x.stride
        self.call(rowwise.norm, x=x, out=out, stride=x.stride, width=x.width, **_norm_arguments(norm))
        return out

    def linear(self, x: Buffer, linear: Linear, residual: Buffer | None = None) -> Buffer:
        return self._multiply(x, linear, residual, fan=1)

    def _multiply(
        self, x: Buffer, linear: Linear, residual: Buffer | None, fan: int,
        source_rows: Buffer | None = None, expert_starts: Tensor | None = None,
    ) -> Buffer:  # fmt: skip
        assert isinstance(linear, PackedLinear) and linear.inputs == x.width
        experts, panels, words = linear.values.shape[:3]
        rounding: Kernel
        product: Kernel
        own: dict[str, Argument] = {"depth": 2 * words, "group_blocks": linear.group // BLOCK}
        if linear.bits == 4 or self._machine.target.has_byte_dot:
            rounding, blocks = bytewise.quantize_blocks, round_up(x.width, BLOCK) // BLOCK
            product = int4.matmul4 if linear.bits == 4 else bytewise.matmul8
            own |= {"rounded": self.buffer(blocks * bytewise.RECORD_BYTES, fan, torch.int8), "blocks": blocks}
        else:
            rounding, product = rowwise.quantize_rows, matmul.matmul
            rounded = self.buffer(round_up(x.width, GROUP), fan, torch.int16)
            own |= {"rounded": rounded, "x_scales": self.buffer(0, fan)}
        out = self.buffer(linear.outputs, fan)
        self.call(rounding, fan=fan, source_rows=source_rows, x=x, stride=x.stride, width=x.width, **own)
        chunks = min(panels, self._machine.threads * (4 if expert_starts is None else 1))
        split = ("rows", matmul.ROW_BLOCK, chunks) if expert_starts is None else ("one", 1, experts * chunks)
        self.call(
            product, split, fan=fan, expert_starts=expert_starts, chunks=chunks,
            weights=linear.values, scales=linear.scales, panels=panels, bias=linear.bias,
            residual=residual, residual_stride=residual.stride if residual else 0,
            out=out, out_stride=out.stride, **own,
        )  # fmt: skip
        return out

    def gelu(self, x: Buffer, tanh: bool) -> Buffer:
        self.call(rowwise.gelu_tanh if tanh else rowwise.gelu_erf, x=x, stride=x.stride, width=x.width)
        return x

    def gated_silu(self, x: Buffer) -> Buffer:
        x.width //= 2
        self.call(rowwise.gated_silu, fan=x.fan, x=x, stride=x.stride, width=x.width)
        return x

    def gate(self, x: Buffer, by: Buffer, weight: Tensor) -> Buffer:
        self.call(
            routing.gate, x=x, stride=x.stride, width=x.width,
            by=by, by_stride=by.stride, by_width=by.width, weight=weight,
        )  # fmt: skip
        return x

    def experts(self, x: Buffer, experts: Experts, residual: Buffer) -> Buffer:
        count, top_k = len(experts.router), experts.top_k
        chosen, slot_rows, choice_slots = (self.buffer(top_k, dtype=torch.int64) for _ in range(3))
        shares, starts = self.buffer(top_k), torch.empty(count + 1, dtype=torch.int64)
        self.call(
            routing.route, x=x, stride=x.stride, width=x.width, router=experts.router, experts=count,
            top_k=top_k, renormalise=experts.renormalise, chosen=chosen, shares=shares,
        )  # fmt: skip
        self.call(
            routing.sort_by_expert, ("one", 1, 1), chosen=chosen, experts=count, top_k=top_k,
            expert_starts=starts, slot_rows=slot_rows, choice_slots=choice_slots,
        )  # fmt: skip
        hidden = self.gated_silu(self._multiply(x, experts.gate_up, None, top_k, slot_rows, starts))
        outputs, out = self._multiply(hidden, experts.down, None, top_k, None, starts), self.buffer(x.width)
        assert outputs.stride == residual.stride == out.stride
        self.call(
            routing.combine, outputs=outputs, residual=residual, out=out, stride=out.stride, width=out.width,
            top_k=top_k, choice_slots=choice_slots, shares=shares,
        )  # fmt: skip
        return out

    def rotate(self, x: Buffer, column: int, heads: int, size: int, norm: Norm | None) -> Buffer:
        part = x.memory[:, column:]
        self.call(rowwise.rotate, x=part, stride=x.stride, heads=heads, size=size, **_norm_arguments(norm))
        return x

    def store(self, x: Buffer, column: int, store: KvStore, layer: int) -> None:
        _, _, kv_heads, _, size = store.keys.shape
        self.call(
            attention.store, x=x.memory[:, column:], stride=x.stride,
            keys=store.keys[layer], values=store.values[layer], page_stride=store.keys.stride(1),
            kv_heads=kv_heads, size=size,
        )  # fmt: skip

    def attend(
        self, x: Buffer, heads: int, store: KvStore, layer: int, window: int = 0, memory: bool = False
    ) -> Buffer:
        _, _, kv_heads, _, size = store.keys.shape
        out, parts = self.buffer(heads * size), self.buffer(softmax.part_width(heads, size))
        self.call(
            attention.attend, ("tile_count", 1, kv_heads),
            x=x, stride=x.stride, out=out, out_stride=out.stride, parts=parts,
            keys=store.keys[layer], values=store.values[layer], page_stride=store.keys.stride(1),
            heads=heads, kv_heads=kv_heads, size=size, window=window, memory=memory,
        )  # fmt: skip
        self.call(
            softmax.join, ("split_count", 1, 1),
            parts=parts, out=out, out_stride=out.stride, heads=heads, size=size,
        )  # fmt: skip
        return out


def run_once(machine: Machine, kernel: Kernel, tasks: int, **arguments: Argument) -> None:
    recorder = CallRecorder(machine, 0, Scratch())
    recorder.call(kernel, ("one", 1, tasks), **arguments)
    machine.run(recorder.table(), np.array([name == "one" for name in STEP_FIELDS], dtype=np.int64))
