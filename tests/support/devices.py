"""The devices that tests run on, and a way to run hand-made programs through their interface."""

import ctypes
import functools
from dataclasses import dataclass

import numpy as np
import pytest

from ntransformer.devices.base import WEIGHT_ALIGNMENT
from ntransformer.devices.cpu.device import CpuDevice, supported_isas
from ntransformer.errors import DeviceError
from ntransformer.formats.quant import F32
from ntransformer.formats.tensor import Tensor
from ntransformer.program.batch import PAGE_SIZE, Batch, Capacity, SamplingParams, Span
from ntransformer.program.ops import (
    Attention,
    Embed,
    GatherRows,
    Group,
    Linear,
    Program,
    StoreKv,
    Value,
    matrices,
    vectors,
)
from tests.emulation import EmulatedGpu, find_compiler
from tests.support.reference import table_rows


@dataclass(frozen=True)
class Target:
    """`kind` is "cpu", "emulated" or "gpu"."""

    kind: str
    isa: str | None = None

    @property
    def is_cuda(self):
        return self.kind != "cpu"

    def open(self):
        if self.kind == "cpu":
            return CpuDevice(3, self.isa)
        from ntransformer.devices.cuda.device import CudaDevice

        if self.kind == "emulated":
            if not find_compiler():
                pytest.skip("the emulated GPU needs g++")
            return CudaDevice(EmulatedGpu())
        from ntransformer.devices.cuda.driver import Driver

        try:
            return CudaDevice(Driver(0))
        except DeviceError as error:
            pytest.skip(str(error))


REAL_GPU = pytest.param(Target("gpu"), id="gpu", marks=pytest.mark.gpu)


@functools.cache
def cpus():
    """As parameters for pytest."""
    return [pytest.param(Target("cpu", isa), id=f"cpu_{isa}") for isa in supported_isas()]


def targets():
    return [*cpus(), pytest.param(Target("emulated"), id="emulated"), REAL_GPU]


def slow_if_emulated(*cases):
    """As parameters for pytest: cases that only `.ci/run` emulates. A tuple holds the arguments."""
    rows = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*row, marks=pytest.mark.slow_if_emulated) for row in rows]


class Sketch:
    """A program that starts with an Embed. Tests run single ops of it, and write their inputs."""

    def __init__(self, width, type=F32, table="table"):
        self.ops = [Embed(Tensor(table, type, (1000, width)), Value(0, width))]
        self.embedded = self.ops[0].dst
        self.stored = {}
        self._recurrents = []

    def value(self, width, per_output=False):
        """For the next op to write."""
        return Value(len(self.ops), width, per_output)

    def add(self, op):
        self.ops.append(op)
        return op

    def matrix(self, type, data):
        shape = (len(data), data.shape[1] // type.block_bytes * type.block_size)
        return self._store(type, shape, data)

    def vector(self, values):
        return self._store(F32, values.shape, values.astype(np.float32))

    def recurrent(self, state):
        """Returns its number."""
        self._recurrents.append(state)
        return len(self._recurrents) - 1

    def input(self, width, src=None):
        """A value from a Linear that is never run."""
        src = src or self.embedded
        weight = Tensor(f"unused.{len(self.ops)}", F32, (width, src.width))
        return self.add(Linear(src, (weight,), self.value(width, src.per_output))).dst

    def gather(self, src=None):
        src = src or self.embedded
        return self.add(GatherRows(src, self.value(src.width, per_output=True)))

    def program(self, vocabulary=32):
        """Adds a head, unless the last op is one."""
        if not (isinstance(self.ops[-1], Linear) and self.ops[-1].dst.per_output):
            self.input(vocabulary, self.gather().dst)
        states = {op.state: op.kv for op in self.ops if isinstance(op, Attention | StoreKv)}
        ops, groups = tuple(self.ops), (Group("head", None, range(len(self.ops))),)
        return Program(ops, groups, tuple(states.values()), ops[-1].dst, tuple(self._recurrents))

    def _store(self, type, shape, data):
        tensor = Tensor(f"weight.{len(self.stored)}", type, shape)
        self.stored[tensor.name] = data
        return tensor


class Rig:
    """A device, and the executors that one test makes on it."""

    def __init__(self, target, device):
        self.target = target
        self.device = device
        self._executors = []

    def executor(self, program, capacity):
        self._executors.append(self.device.executor(program, capacity))
        return self._executors[-1]

    def place(self, data, aligned=False):
        """Puts a weight at the least aligned address that the device must take."""
        data, link = np.ascontiguousarray(data), self.device.link
        skew = WEIGHT_ALIGNMENT if link or aligned else 1
        address = self.device.allocate(skew + data.nbytes) + skew
        if link:
            link.copy(address, data.ctypes.data, data.nbytes)
            link.fence().wait()
        else:
            ctypes.memmove(address, data.ctypes.data, data.nbytes)
        return address

    def bind(self, executor, ops, stored):
        names = {tensor.name for op in ops for tensor in (*matrices(op), *vectors(op))}
        return executor.bind(ops, {name: self.place(stored[name]) for name in sorted(names)})

    def close(self):
        for executor in self._executors:
            executor.close()


def pages_for(tokens):
    return -(-tokens // PAGE_SIZE)


def capacity_for(rows, outputs=1):
    """For one sequence of that many tokens."""
    return Capacity(rows, outputs, 1, pages_for(rows) * PAGE_SIZE, pages_for(rows))


def chain(rows, outputs=(), draws=None):
    """A batch of one new sequence."""
    span = Span((0,) * rows, 0, tuple(range(pages_for(rows))))
    return Batch((span,), tuple(outputs), tuple(draws or [SamplingParams()] * len(outputs)))


def run_alone(rig, sketch, op, given, batch=None):
    """One op's result, from the rows that are `given` for each of its inputs."""
    program, rows = sketch.program(), len(next(iter(given.values())))
    executor = rig.executor(program, capacity_for(rows))
    begin(executor, program, batch or chain(rows))
    for value, x in given.items():
        executor.write(value, x)
    rig.bind(executor, [op], sketch.stored).run()
    result = executor.read(op.dst)
    executor.finish()
    return result


def begin(executor, program, batch):
    """For a step whose Embed is not run."""
    row_bytes = sum(table.row_bytes for table in program.tables)
    executor.begin(batch, np.zeros((batch.rows, row_bytes), np.uint8))


def run_step(executor, program, stored, subgraphs, batch):
    """Returns the tokens and the logits."""
    rows = [table_rows(table, stored[table.name], batch.spans) for table in program.tables]
    executor.begin(batch, np.hstack(rows))
    for subgraph in subgraphs:
        subgraph.run()
    return executor.finish().tokens, executor.read(program.logits)
