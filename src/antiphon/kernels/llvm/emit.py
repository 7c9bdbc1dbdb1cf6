"""Control flow for kernels, and how a kernel receives its arguments.

A kernel is a Python function that runs once, at start-up, to emit code. So `for i in range(4)`
unrolls, while `for i in emit.range(0, n)` is a loop in the machine code.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import TypeVar

from llvmlite import ir

from antiphon.kernels.llvm.target import CpuTarget
from antiphon.kernels.llvm.values import (
    F32,
    I32,
    I64,
    LANES,
    POINTER,
    Float,
    Ints,
    Operand,
    Pointer,
    Value,
    constant,
)

Kernel = Callable[..., None]
Kind = TypeVar("Kind", bound=Pointer)

# A parameter with one of these names changes with every step. The others are fixed when recorded.
STEP_FIELDS = (
    "one", "rows", "tile_count", "tiles", "split_count", "splits",
    "page_table", "slots", "first", "stop", "rotation",
)  # fmt: skip
KERNEL_TYPE = ir.FunctionType(ir.VoidType(), [POINTER, POINTER, I64])  # Arguments, step fields, task


class Variable:
    def __init__(self, emit: "Emitter", initial: Value) -> None:
        self._builder = emit.builder
        self._type = initial.raw.type
        with emit.builder.goto_entry_block():
            self._slot = emit.builder.alloca(self._type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot, typ=self._type))

    @value.setter
    def value(self, value: Value) -> None:
        self._builder.store(value.raw, self._slot)


class Emitter:
    def __init__(self, function: ir.Function, target: CpuTarget) -> None:
        self.target = target
        self.builder = ir.IRBuilder(function.append_basic_block())
        body = function.append_basic_block()
        self.builder.branch(body)
        self.builder.position_at_end(body)

    def number(self, number: Operand, lanes: int = 1) -> Value:
        if isinstance(number, Value):
            return number
        return constant(self.builder, F32 if isinstance(number, float) else I64, number, lanes)

    def variable(self, initial: Operand, lanes: int = 1) -> Variable:
        return Variable(self, self.number(initial, lanes))

    def scratch(self, kind: type[Kind], size: Operand) -> Kind:
        """Stack memory. Call it outside any loop."""
        memory = self.builder.alloca(kind.element, self.number(size).raw)
        memory.align, memory.type = 64, POINTER
        return kind(self.builder, memory)

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return self.builder.if_then(condition.raw)

    def loop(self, condition: Callable[[], Value]) -> Iterator[None]:
        head, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(head)
        self.builder.position_at_end(head)
        self.builder.cbranch(condition().raw, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(head)
        self.builder.position_at_end(after)

    def range(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        counter = self.variable(start)
        for _ in self.loop(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step

    def cases(self, count: Value, possible: Iterable[int]) -> Iterator[int]:
        """Emit the body once for each possible count, so that it can unroll over it."""
        for case in possible:
            with self.when(count.equals(case)):
                yield case

    def sweep(self, width: Value) -> Iterator[tuple[Value, int]]:
        """(index, lanes) over any width: whole vectors first, then single values."""
        whole = width // LANES * LANES
        for index in self.range(0, whole, LANES):
            yield index, LANES
        for index in self.range(whole, width):
            yield index, 1

    def reduce(
        self, width: Value, term: Callable[[Value, int], Value], combine: Callable[[Value, Value], Value]
    ) -> Value:
        """Combine `term(index, lanes)` over a sweep, starting from zero."""
        totals = {LANES: self.variable(0.0, LANES), 1: self.variable(0.0)}
        for index, lanes in self.sweep(width):
            totals[lanes].value = combine(totals[lanes].value, term(index, lanes))
        return combine(fold(totals[LANES].value, combine), totals[1].value)


def fold(lanes: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while lanes.lanes > 1:
        lanes = combine(*lanes.halves())
    return lanes


def recorded_parameters(kernel: Kernel) -> list[str]:
    return [name for name in list(inspect.signature(kernel).parameters)[2:] if name not in STEP_FIELDS]


def emit_kernel(module: ir.Module, kernel: Kernel, target: CpuTarget) -> None:
    """Add `kernel(emit, task, ...)` to the module. Each parameter arrives as one 64-bit word."""
    function = ir.Function(module, KERNEL_TYPE, kernel.__name__)
    emit = Emitter(function, target)
    builder = emit.builder
    recorded, step = Ints(builder, function.args[0]), Ints(builder, function.args[1])
    names = recorded_parameters(kernel)
    arguments: list[Value | Pointer] = []
    for name, parameter in list(inspect.signature(kernel).parameters.items())[2:]:
        word = step[STEP_FIELDS.index(name)] if name in STEP_FIELDS else recorded[names.index(name)]
        if issubclass(parameter.annotation, Pointer):
            arguments.append(parameter.annotation(builder, builder.inttoptr(word.raw, POINTER)))
        else:
            arguments.append(word.to(I32).reinterpret(F32) if parameter.annotation is Float else word)
    kernel(emit, Value(builder, function.args[2]), *arguments)
    builder.ret_void()
