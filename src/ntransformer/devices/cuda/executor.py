"""Runs a program's steps on a GPU."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.base import Fence, non_finite_logits
from ntransformer.devices.cuda import lowering
from ntransformer.devices.cuda.gpu import Gpu, Graph, Launch
from ntransformer.devices.cuda.step import WIDE_ROWS, Shape, StepWriter
from ntransformer.devices.cuda.workspace import lay_out
from ntransformer.errors import ModelError
from ntransformer.program.batch import MAX_RANKED, PAGE_SIZE, Batch, Capacity, StepResult
from ntransformer.program.mailbox import FLAGS
from ntransformer.program.ops import Attention, Embed, Op, Program, Value
from ntransformer.progress import Progress
from ntransformer.storage.memory import view

SHAPES_KEPT = 8
FEWEST_FOR_GRAPH = 16
EXCHANGE_BYTES = 1 << 20
CHOICE = struct.Struct("<if")


@dataclass(slots=True)
class _Lowered:
    launches: list[Launch]
    graph: Graph | None = None

    def close(self) -> None:
        if self.graph is not None:
            self.graph.close()


class _Subgraph:
    def __init__(
        self, executor: "CudaExecutor", gpu: Gpu, ops: Sequence[Op], addresses: Mapping[str, int]
    ) -> None:
        self._executor, self._gpu, self._ops, self._addresses = executor, gpu, ops, addresses
        self._by_shape: dict[Shape, _Lowered] = {}
        # After a hand-off to the CPU nothing is queued, so the GPU waits for every launch.
        self._fewest_for_graph = 2 if FLAGS in addresses else FEWEST_FOR_GRAPH

    def run(self) -> None:
        shape = self._executor.shape
        lowered = self._by_shape.pop(shape, None)
        if lowered is None:
            if len(self._by_shape) == SHAPES_KEPT:
                self._by_shape.pop(next(iter(self._by_shape))).close()
            lowered = _Lowered(self._executor.lower(self._ops, self._addresses))
        elif lowered.graph is None and len(lowered.launches) >= self._fewest_for_graph:
            # Recording costs more than launching, and most prompt lengths never come again.
            lowered.graph = self._gpu.record(lowered.launches)
        self._by_shape[shape] = lowered
        if lowered.graph is None:
            self._gpu.launch(lowered.launches)
        else:
            lowered.graph.launch()

    def close(self) -> None:
        while self._by_shape:
            self._by_shape.popitem()[1].close()


class CudaExecutor:
    def __init__(self, gpu: Gpu, program: Program, capacity: Capacity, progress: Progress) -> None:
        attentions = [op for op in program.ops if isinstance(op, Attention)]
        group = max((op.heads // op.kv.heads for op in attentions), default=1)
        if group > WIDE_ROWS:
            raise ModelError(
                f"The GPU takes at most {WIDE_ROWS} heads to a KV head. Use --device cpu."
            )
        gpu.prepare(lowering.kernels_for(program, capacity, gpu.traits), progress)
        self._gpu, self._program, self.capacity = gpu, program, capacity
        workspace = lay_out(program, capacity)
        step_bytes = workspace.kv - workspace.step
        self._base = gpu.allocate(workspace.nbytes)
        gpu.zero(self._base + workspace.counters, workspace.step - workspace.counters)
        self._lowering = lowering.Lowering(program, capacity, gpu.traits, self._base)

        # Host memory that kernels reach: the step, a place to exchange values, and the draws.
        choice_bytes = CHOICE.size * MAX_RANKED * capacity.outputs
        self._step = gpu.allocate_mapped(step_bytes + EXCHANGE_BYTES + choice_bytes)
        self._exchange = self._step + step_bytes
        self._choices = self._exchange + EXCHANGE_BYTES
        self._exchanged = np.frombuffer(view(self._exchange, EXCHANGE_BYTES), np.uint8)
        self._drawn = view(self._choices, choice_bytes)
        embedding = max(
            (op.table.row_bytes for op in program.ops if isinstance(op, Embed)), default=0
        )
        self._writer = StepWriter(view(self._step, step_bytes), group, embedding)

        self.shape = Shape(0, 0, 0, True)
        self._batch = Batch(())
        self._idle = True
        self._subgraphs: list[_Subgraph] = []

    def fence(self) -> Fence:
        return self._gpu.fence()

    def wait_for(self, fence: Fence) -> None:
        self._gpu.wait_for(fence)

    def bind(self, ops: Sequence[Op], addresses: Mapping[str, int]) -> _Subgraph:
        self._subgraphs.append(_Subgraph(self, self._gpu, ops, addresses))
        return self._subgraphs[-1]

    def lower(self, ops: Sequence[Op], addresses: Mapping[str, int]) -> list[Launch]:
        """For the batch that has begun."""
        sections = self._writer.sections(self.shape)
        return list(self._lowering.launches(ops, addresses, self.shape, sections))

    def begin(self, batch: Batch, embeddings: NDArray[np.uint8]) -> None:
        if not self._idle:
            self._gpu.synchronize()
        self._idle, self._batch = False, batch
        self.shape, nbytes = self._writer.write(batch, embeddings)
        self._gpu.launch([lowering.copy(self._lowering.step, self._step, nbytes)])

    def finish(self) -> StepResult:
        outputs, ranked = self.shape.outputs, max(1, self._batch.ranked)
        if outputs:
            sections = self._writer.sections(self.shape)
            self._gpu.launch([self._lowering.sample(outputs, ranked, sections, self._choices)])
        self._gpu.synchronize()
        self._idle = True
        choices = list(CHOICE.iter_unpack(self._drawn[: CHOICE.size * outputs * ranked]))
        tokens = [token for token, _ in choices[::ranked]]
        if -1 in tokens:
            raise non_finite_logits()
        if not self._batch.ranked:
            return StepResult(tokens)
        lists = (choices[first : first + ranked] for first in range(0, len(choices), ranked))
        return StepResult(tokens, [list(takewhile(lambda c: c[0] >= 0, each)) for each in lists])

    def move_kv(self, moves: Sequence[tuple[int, int]]) -> None:
        planes = self._planes()
        table = b"".join(struct.pack("<2Q", address, nbytes // 4) for address, nbytes in planes)
        most = (EXCHANGE_BYTES - len(table)) // 8
        for first in range(0, len(moves) if planes else 0, most):
            some = np.array(moves[first : first + most], np.uint32)
            self._put(np.frombuffer(table + some.tobytes(), np.uint8))
            arguments = struct.pack("<3Q", self._exchange, self._exchange + len(table), len(some))
            self._gpu.launch([Launch(lowering.MOVE_CELLS, (len(planes), 1, 1), 256, 0, arguments)])

    def read_page(self, page: int) -> bytes:
        parts = []
        for address, cell in self._planes():
            parts.append(part := np.empty(PAGE_SIZE * cell, np.uint8))
            self._gpu.download(part.ctypes.data, address + page * len(part), len(part))
        return b"".join(part.tobytes() for part in parts)

    def write_page(self, page: int, data: bytes) -> None:
        left = np.frombuffer(data, np.uint8)
        for address, cell in self._planes():
            size = PAGE_SIZE * cell
            self._upload(address + page * size, left[:size])
            left = left[size:]

    def read(self, value: Value, rows: range | None = None) -> NDArray[np.float32]:
        if rows is None:
            rows = range(self.shape.outputs if value.per_output else self.shape.rows)
        copy = np.empty((len(rows), value.width), np.float32)
        if rows:
            first = self._lowering.address(value) + 4 * value.width * rows.start
            self._gpu.download(copy.ctypes.data, first, copy.nbytes)
        return copy

    def write(self, value: Value, rows: NDArray[np.float32]) -> None:
        data = np.ascontiguousarray(rows, np.float32).reshape(-1).view(np.uint8)
        self._upload(self._lowering.address(value), data)

    def close(self) -> None:
        if self._base:
            for subgraph in self._subgraphs:
                subgraph.close()
            self._gpu.free(self._base)
            self._gpu.free(self._step)
            self._base = 0

    def _planes(self) -> list[tuple[int, int]]:
        states = range(len(self._program.states))
        return [plane for state in states for plane in self._lowering.planes(state)]

    def _upload(self, target: int, data: NDArray[np.uint8]) -> None:
        for skip in range(0, len(data), EXCHANGE_BYTES):
            piece = data[skip : skip + EXCHANGE_BYTES]
            self._put(piece)
            self._gpu.launch([lowering.copy(target + skip, self._exchange, len(piece))])

    def _put(self, data: NDArray[np.uint8]) -> None:
        # A queued kernel may still be reading what was there.
        self._gpu.synchronize()
        self._exchanged[: len(data)] = data
