"""CPU assist: the cores multiply FFN groups where they lie in RAM, and only activations cross."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ntransformer.devices.base import Device, Executor, Subgraph
from ntransformer.program.batch import Batch, Capacity, Span
from ntransformer.program.ops import Group, Op, Program, inputs


class Assistant:
    def __init__(self, cpu: Device, program: Program, groups: Collection[Group], rows: int) -> None:
        ops = tuple(program.ops[op] for op in sorted(op for group in groups for op in group.ops))
        capacity = Capacity(rows=rows, outputs=1, sequences=1, context=rows, pages=0)
        self._executor = cpu.executor(Program(ops, (), (), ops[-1].dst), capacity)

    def begin(self, rows: int) -> None:
        self._executor.begin(Batch((Span((0,) * rows, 0, ()),)), np.empty((rows, 0), np.uint8))

    def bind(self, ops: Sequence[Op], addresses: Mapping[str, int], gpu: Executor) -> Subgraph:
        return _HandOff(ops, self._executor.bind(ops, addresses), gpu, self._executor)

    def close(self) -> None:
        self._executor.close()


class _HandOff:
    def __init__(self, ops: Sequence[Op], subgraph: Subgraph, gpu: Executor, cpu: Executor) -> None:
        self._needed = {value for op in ops for value in inputs(op)} - {op.dst for op in ops}
        self._result = ops[-1].dst
        self._subgraph, self._gpu, self._cpu = subgraph, gpu, cpu

    def run(self) -> None:
        for value in self._needed:
            self._cpu.write(value, self._gpu.read(value))
        self._subgraph.run()
        self._gpu.write(self._result, self._cpu.read(self._result))
