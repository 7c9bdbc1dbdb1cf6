"""Compiles the kernels, and runs a recorded program of them on several threads.

A program is a table with a row for each kernel call. Threads claim a row's tasks one by one and move
on when all are done. No task belongs to a thread, so one that wakes late delays nobody.
"""

import ctypes
import functools
import queue
import threading
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import binding, ir

from antiphon.cache import remembered
from antiphon.kernels.llvm import (
    attention,
    bytewise,
    convolution,
    editing,
    experts,
    int4,
    matmul,
    rounding,
    rowwise,
    softmax,
)
from antiphon.kernels.llvm.emit import KERNEL_TYPE, Emitter, Kernel, emit_kernel
from antiphon.kernels.llvm.target import CpuTarget
from antiphon.kernels.llvm.values import I32, I64, POINTER, Ints, Value, intrinsic
from antiphon.kernels.paged import Indices

KERNELS: tuple[Kernel, ...] = (
    rowwise.norm, rowwise.rotate, rowwise.gated_silu, rowwise.gelu_tanh, rowwise.gelu_erf,
    bytewise.quantize_blocks, int4.matmul4,
    attention.store, attention.attend, softmax.join, rounding.round_weights,
    experts.route, experts.gate, experts.sort_by_expert, experts.combine, editing.move, editing.turn,
    convolution.convolve, convolution.mix, convolution.snake, convolution.moments, convolution.rescale,
)  # fmt: skip

# A row: the kernel's address; a step field, divisor and multiplier that count its tasks; arguments.
ROW_WORDS = 24
_COUNTER_WORDS = 8  # A cache line for each row's counts of claimed and finished tasks.
_SPINS_BEFORE_YIELD = 512


def _kernels_for(target: CpuTarget) -> tuple[Kernel, ...]:
    if target.has_byte_dot:
        return *KERNELS, bytewise.matmul8
    return *KERNELS, rowwise.quantize_rows, matmul.matmul


def _emit_runner(module: ir.Module, target: CpuTarget) -> None:
    signature = ir.FunctionType(ir.VoidType(), [POINTER, I64, POINTER, POINTER, I64])
    function = ir.Function(module, signature, "run_program")
    emit = Emitter(function, target)
    builder = emit.builder
    table, step, counters = (Ints(builder, function.args[index]) for index in (0, 2, 3))
    yield_core = builder.inttoptr(function.args[4], ir.FunctionType(I32, []).as_pointer())

    def increment(counter: Ints) -> Value:
        return Value(builder, builder.atomic_rmw("add", counter.raw, I64(1), "acq_rel"))

    def run_row(row: Ints, claimed: Ints, finished: Ints) -> None:
        tasks = step[row[1]].ceil_div(row[2]) * row[3]
        kernel = builder.inttoptr(row[0].raw, KERNEL_TYPE.as_pointer())
        task = emit.variable(increment(claimed))
        for _ in emit.loop(lambda: task.value < tasks):
            builder.call(kernel, [(row + 4).raw, step.raw, task.value.raw])
            increment(finished)
            task.value = increment(claimed)
        spins = emit.variable(0)
        for _ in emit.loop(
            lambda: Value(builder, builder.load_atomic(finished.raw, "acquire", 8, typ=I64)) < tasks
        ):
            spins.value += 1
            if target.is_x86:
                intrinsic(builder, "llvm.x86.sse2.pause", ir.VoidType())
            # The thread that we wait for may need this very core.
            with emit.when(spins.value > _SPINS_BEFORE_YIELD):
                builder.call(yield_core, [])

    for index in emit.range(0, Value(builder, function.args[1])):
        run_row(
            table + index * ROW_WORDS,
            counters + index * _COUNTER_WORDS,
            counters + (index * _COUNTER_WORDS + 1),
        )
    builder.ret_void()


def _target_machine(target: CpuTarget) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=3, jit=True
    )


def build(target: CpuTarget) -> tuple[binding.ModuleRef, binding.TargetMachine]:
    """Every kernel, optimised for `target`, and the machine that turns them into its instructions."""
    source = ir.Module()
    source.triple = target.triple
    for kernel in _kernels_for(target):
        emit_kernel(source, kernel, target)
    _emit_runner(source, target)
    machine = _target_machine(target)
    module = binding.parse_assembly(str(source))
    module.data_layout = str(machine.target_data)
    module.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False  # Done by hand.
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module, machine


@functools.cache
def _object_code(target: CpuTarget) -> bytes:
    def compile_all() -> bytes:
        module, machine = build(target)
        return machine.emit_object(module)

    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return remembered("kernels", [repr(target), version("llvmlite"), *sources], compile_all)


class Machine:
    def __init__(self, target: CpuTarget, threads: int) -> None:
        self.target = target
        self.threads = threads
        self._code = binding.create_mcjit_compiler(binding.parse_assembly(""), _target_machine(target))
        self._code.add_object_file(binding.ObjectFileRef.from_data(_object_code(target)))
        self._code.finalize_object()
        address_of = self._code.get_function_address
        self.addresses = {kernel: address_of(kernel.__name__) for kernel in _kernels_for(target)}
        entry = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5)
        self._run_program = entry(address_of("run_program"))
        self._yield_core = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value
        self._invitations: queue.SimpleQueue[tuple[tuple[Any, ...], object]] = queue.SimpleQueue()
        for _ in range(threads - 1):
            threading.Thread(target=self._help, name="kernels", daemon=True).start()

    def _help(self) -> None:
        while True:
            arguments, _keep_alive = self._invitations.get()
            self._run_program(*arguments)

    def run(self, table: Indices, step: Indices) -> None:
        # Fresh counters, so that a helper who arrives after the end finds nothing left to claim.
        counters = np.zeros(len(table) * _COUNTER_WORDS, dtype=np.int64)
        arguments = (table.ctypes.data, len(table), step.ctypes.data, counters.ctypes.data, self._yield_core)
        for _ in range(self.threads - 1):
            self._invitations.put((arguments, (table, step, counters)))
        self._run_program(*arguments)


@functools.cache
def machine_for(target: CpuTarget, threads: int) -> Machine:
    return Machine(target, threads)
