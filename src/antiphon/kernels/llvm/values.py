"""Numbers, vectors and pointers whose Python operators emit LLVM instructions."""

from typing import ClassVar, Self, Union

from llvmlite import ir

LANES = 16  # LLVM splits a vector into as many registers as the processor needs.

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
POINTER = ir.PointerType()

Operand = Union["Value", int, float]


def vector(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def constant(builder: ir.IRBuilder, element: ir.Type, number: float, lanes: int = 1) -> "Value":
    return Value(builder, ir.Constant(vector(element, lanes), number if lanes == 1 else [number] * lanes))


def lane_numbers(builder: ir.IRBuilder) -> "Value":
    return Value(builder, ir.Constant(ir.VectorType(I32, LANES), list(range(LANES))))


def intrinsic(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> "Value":
    function = builder.module.globals.get(name) or ir.Function(
        builder.module, ir.FunctionType(result, [argument.type for argument in arguments]), name
    )
    return Value(builder, builder.call(function, arguments))


class Value:
    """A scalar or a vector. A scalar or Python number that meets a vector is broadcast."""

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value) -> None:
        self.builder = builder
        self.raw = raw
        self.lanes: int = getattr(raw.type, "count", 1)
        self.element: ir.Type = getattr(raw.type, "element", raw.type)

    def _new(self, raw: ir.Value) -> "Value":
        return Value(self.builder, raw)

    def like(self, other: Operand, lanes: int) -> ir.Value:
        if isinstance(other, Value):
            return other.splat(lanes).raw
        return constant(self.builder, self.element, other, lanes).raw

    def _align(self, *others: Operand) -> list[ir.Value]:
        lanes = max(value.lanes for value in (self, *others) if isinstance(value, Value))
        return [self.like(value, lanes) for value in (self, *others)]

    def _binary(self, other: Operand, for_ints: str, for_floats: str = "") -> "Value":
        return self._new(
            getattr(self.builder, for_floats if self.element == F32 else for_ints)(*self._align(other))
        )

    def _compare(self, relation: str, other: Operand) -> "Value":
        compare = self.builder.fcmp_ordered if self.element == F32 else self.builder.icmp_signed
        return self._new(compare(relation, *self._align(other)))

    def _float_intrinsic(self, name: str, *others: Operand) -> "Value":
        arguments = self._align(*others)
        lanes = getattr(arguments[0].type, "count", 1)
        suffix = "f32" if lanes == 1 else f"v{lanes}f32"
        return intrinsic(self.builder, f"llvm.{name}.{suffix}", arguments[0].type, *arguments)

    def __add__(self, other: Operand) -> "Value":
        return self._binary(other, "add", "fadd")

    def __sub__(self, other: Operand) -> "Value":
        return self._binary(other, "sub", "fsub")

    def __mul__(self, other: Operand) -> "Value":
        return self._binary(other, "mul", "fmul")

    def __truediv__(self, other: Operand) -> "Value":
        return self._binary(other, "", "fdiv")

    def __rtruediv__(self, other: float) -> "Value":
        return constant(self.builder, F32, other) / self

    def __floordiv__(self, other: Operand) -> "Value":
        return self._binary(other, "udiv")

    def __mod__(self, other: Operand) -> "Value":
        return self._binary(other, "urem")

    def __lshift__(self, other: Operand) -> "Value":
        return self._binary(other, "shl")

    def __rshift__(self, other: Operand) -> "Value":
        return self._binary(other, "lshr")

    def __and__(self, other: Operand) -> "Value":
        return self._binary(other, "and_")

    def __lt__(self, other: Operand) -> "Value":
        return self._compare("<", other)

    def __gt__(self, other: Operand) -> "Value":
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> "Value":
        return self._compare(">=", other)

    def __abs__(self) -> "Value":
        return self._float_intrinsic("fabs")

    def __bool__(self) -> bool:
        raise TypeError("A kernel's values are unknown until it runs: use Emitter.when or select.")

    def equals(self, other: Operand) -> "Value":
        return self._compare("==", other)

    def select(self, chosen: "Value", otherwise: Operand) -> "Value":
        return self._new(self.builder.select(self.raw, *chosen._align(otherwise)))

    def min(self, other: Operand) -> "Value":
        return (self < other).select(self, other)

    def max(self, other: Operand) -> "Value":
        return (self > other).select(self, other)

    def ceil_div(self, other: Operand) -> "Value":
        return (self + other - 1) // other

    def fma(self, factor: Operand, addend: Operand) -> "Value":
        return self._float_intrinsic("fmuladd", factor, addend)

    def sqrt(self) -> "Value":
        return self._float_intrinsic("sqrt")

    def to(self, element: ir.Type) -> "Value":
        if element == self.element:
            return self
        if self.element in (F16, F32):
            convert = self.builder.fpext if element == F32 else self.builder.fptrunc
        elif element == F32:
            convert = self.builder.sitofp
        else:
            convert = self.builder.sext if element.width > self.element.width else self.builder.trunc
        return self._new(convert(self.raw, vector(element, self.lanes)))

    def reinterpret(self, element: ir.Type, lanes: int | None = None) -> "Value":
        return self._new(self.builder.bitcast(self.raw, vector(element, lanes or self.lanes)))

    def splat(self, lanes: int) -> "Value":
        if lanes == self.lanes:
            return self
        single = self.builder.insert_element(
            ir.Constant(ir.VectorType(self.element, 1), None), self.raw, I32(0)
        )
        return self._new(single).pick([0] * lanes)

    def pick(self, lanes: list[int] | range, more: "Value | None" = None) -> "Value":
        """The given lanes of this vector, followed by those of `more`."""
        if len(lanes) == 1:
            return self._new(self.builder.extract_element(self.raw, I32(lanes[0])))
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return self._new(self.builder.shuffle_vector(self.raw, (self if more is None else more).raw, mask))

    def halves(self) -> tuple["Value", "Value"]:
        return self.pick(range(self.lanes // 2)), self.pick(range(self.lanes // 2, self.lanes))


class Int(Value):
    """Marks a kernel's 64-bit integer parameter."""


class Float(Value):
    """Marks a kernel's float32 parameter."""


class Pointer:
    element: ClassVar[ir.Type]

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value) -> None:
        self.builder = builder
        self.raw = raw

    def __add__(self, offset: Operand) -> Self:
        index = offset.raw if isinstance(offset, Value) else I64(offset)
        return type(self)(self.builder, self.builder.gep(self.raw, [index], source_etype=self.element))

    def __getitem__(self, index: Operand) -> Value:
        return self.load(index, 1)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        if not isinstance(value, Value):
            value = constant(self.builder, self.element, value)
        self.builder.store(value.to(self.element).raw, (self + index).raw, align=1)

    def load(self, index: Operand, lanes: int = LANES, element: ir.Type | None = None) -> Value:
        kind = vector(element or self.element, lanes)
        return Value(self.builder, self.builder.load((self + index).raw, typ=kind, align=1))

    def is_given(self) -> Value:
        return Value(self.builder, self.builder.ptrtoint(self.raw, I64)) > 0

    def prefetch(self, is_near: bool = True) -> None:
        """Into the first cache, or else the second, which can wait for more lines at once."""
        read, nearness, data = I32(0), I32(3 if is_near else 2), I32(1)
        intrinsic(self.builder, "llvm.prefetch.p0", ir.VoidType(), self.raw, read, nearness, data)


class Bytes(Pointer):
    element = I8


class Shorts(Pointer):
    element = I16


class Ints(Pointer):
    element = I64


class Halves(Pointer):
    element = F16


class Floats(Pointer):
    element = F32
