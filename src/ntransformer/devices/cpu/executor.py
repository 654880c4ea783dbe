"""Runs a program's ops on the pool. Everything is done by the time a call returns."""

import ctypes
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.base import Fence, non_finite_logits
from ntransformer.devices.cpu import library
from ntransformer.devices.cpu.pool import Calls, Pool
from ntransformer.devices.cpu.workspace import lay_out_workspace
from ntransformer.errors import DeviceError, ModelError
from ntransformer.formats.quant import SUPPORTED
from ntransformer.formats.tensor import Tensor
from ntransformer.program.batch import PAGE_SIZE, Batch, Capacity, StepResult
from ntransformer.program.draws import draw_token, rank_tokens
from ntransformer.program.memory import cell_bytes
from ntransformer.program.ops import (
    Angles,
    Attention,
    Embed,
    KvState,
    Linear,
    Op,
    Pick,
    Program,
    Value,
)
from ntransformer.storage.memory import HostBuffer

MAX_HEAD_SIZE = 256
COLUMN_MULTIPLE = 32


class Reached:
    """The fence of a queue that never has work pending."""

    def wait(self) -> None:
        """Returns at once."""


@dataclass(frozen=True, slots=True)
class CpuStretch:
    executor: "CpuExecutor"
    calls: Calls

    def run(self) -> None:
        self.executor.run(self.calls)


class CpuExecutor:
    """It holds `weights`, so that dropping an open device frees nothing that is in use."""

    def __init__(
        self, pool: Pool, weights: Sequence[HostBuffer], program: Program, capacity: Capacity
    ) -> None:
        for state in program.states:
            _check_state(state, capacity.kv_type)
        self._pool = pool
        self._weights = weights
        self._program = program
        self._capacity = capacity
        self._layout = layout = lay_out_workspace(program, capacity, pool.threads)
        buffer = HostBuffer(layout.nbytes)
        self._memory: NDArray[np.uint8] | None = buffer.array
        self._base = buffer.address
        states = [
            library.Kv(self._base + at, state.heads, state.head_size, capacity.kv_type == "q8_0")
            for state, at in zip(program.states, layout.states, strict=True)
        ]
        self._states = (library.Kv * len(states))(*states)
        self._step = library.Step(
            pool=pool.handle,
            staging=self._base + layout.staging.start,
            staging_bytes=len(layout.staging),
            embeddings=self._base + layout.embeddings.start,
        )
        self._has_positions = any(isinstance(op, Angles | Attention) for op in program.ops)
        self._batch = Batch(())
        self._tables = array("i")

    def bind(self, ops: Sequence[Op], addresses: Mapping[str, int]) -> CpuStretch:
        return CpuStretch(self, self._pool.prepare([self._call(op, addresses) for op in ops]))

    def begin(self, batch: Batch, embeddings: NDArray[np.uint8]) -> None:
        rows, capacity = batch.rows, self._capacity
        if rows > capacity.rows or len(batch.outputs) > capacity.outputs:
            raise ValueError(f"the batch exceeds {capacity}")
        if not all(0 <= row < rows for row in batch.outputs):
            raise ValueError("an output is not a row of the batch")
        spans, positions, lists = self._describe(batch) if self._has_positions else ([], [], [])
        if room := self._layout.embeddings:
            self._open_memory()[room.start : room.stop][: embeddings.size] = embeddings.ravel()

        self._batch = batch
        self._tables = array("i", [*spans, *positions, *batch.outputs, *lists])
        step = self._step
        step.spans = self._tables.buffer_info()[0]
        step.positions = (step.spans or 0) + 4 * len(spans)
        step.picked = (step.positions or 0) + 4 * len(positions)
        step.lists = (step.picked or 0) + 4 * len(batch.outputs)
        step.span_count, step.rows, step.outputs = len(batch.spans), rows, len(batch.outputs)

    def run(self, calls: Calls) -> None:
        self._open_memory()
        self._pool.run(self._step, calls)

    def finish(self) -> StepResult:
        logits = self._rows(self._program.logits)[: len(self._batch.outputs)]
        if not np.isfinite(logits).all():
            raise non_finite_logits()
        batch = self._batch
        rows = zip(logits, batch.draws, strict=True)
        kept = logits.copy() if batch.keep_logits else None
        if not batch.ranked:
            return StepResult([draw_token(row, draw) for row, draw in rows], kept)
        ranked = [rank_tokens(row, draw, batch.ranked) for row, draw in rows]
        return StepResult([best[0][0] for best in ranked], kept, ranked)

    def move_cells(self, moves: Sequence[tuple[int, int]]) -> None:
        if not moves:
            return
        slots = array("i", [slot for move in moves for slot in move])
        if min(slots) < 0 or max(slots) >= self._capacity.pages * PAGE_SIZE:
            raise ValueError("a slot lies outside the pool")
        states = self._states
        job = library.Moves(
            ctypes.addressof(states), slots.buffer_info()[0], len(states), len(moves)
        )
        self.run(self._pool.prepare([("move_cells", job)]))

    def read_page(self, page: int) -> bytes:
        return b"".join(part.tobytes() for part in self._parts_of(page))

    def write_page(self, page: int, data: bytes) -> None:
        left = np.frombuffer(data, np.uint8)
        for part in self._parts_of(page):
            part[:], left = left[: len(part)], left[len(part) :]

    def read(self, value: Value) -> NDArray[np.float32]:
        return self._rows(value).copy()

    def write(self, value: Value, rows: NDArray[np.float32]) -> None:
        self._rows(value)[:] = rows

    def fence(self) -> Fence:
        return Reached()

    def wait_for(self, fence: Fence) -> None:
        fence.wait()

    def close(self) -> None:
        self._memory = None

    def _open_memory(self) -> NDArray[np.uint8]:
        if self._memory is None:
            raise DeviceError("The CPU executor has been closed. Load the model again.")
        return self._memory

    def _parts_of(self, page: int) -> Iterator[NDArray[np.uint8]]:
        for state, start in zip(self._program.states, self._layout.states, strict=True):
            size = PAGE_SIZE * cell_bytes(state, self._capacity.kv_type)
            yield self._open_memory()[start + page * size :][:size]

    def _rows(self, value: Value) -> NDArray[np.float32]:
        shape = (self._step.outputs if value.per_output else self._step.rows, value.width)
        return np.ndarray(shape, np.float32, self._open_memory().data, self._layout.values[value])

    def _describe(self, batch: Batch) -> tuple[list[int], list[int], list[int]]:
        """The kernels' `Span`s, each row's position, and the lists that the spans point into."""
        spans: list[int] = []
        positions: list[int] = []
        lists: list[int] = []
        pool = self._capacity.pages
        for span in batch.spans:
            needed = -(-span.end // PAGE_SIZE) if self._program.states else 0
            pages = span.pages[:needed]
            if len(pages) < needed or (pages and not 0 <= min(pages) <= max(pages) < pool):
                raise ValueError("a span's cells lie outside the pool")
            spans += (len(positions), len(span.tokens), span.start, span.chain_length)
            spans += (len(lists), len(lists) + len(pages))
            positions += span.positions()
            lists += (*pages, *(span.parents or ()))
        return spans, positions, lists

    def _address(self, value: Value) -> int:
        return self._base + self._layout.values[value]

    def _call(self, op: Op, addresses: Mapping[str, int]) -> tuple[str, ctypes.Structure]:
        dst = self._address(op.dst)
        match op:
            case Embed(table=table):
                _check_matrix(table)
                return "embed", library.Embed(dst, table.row_bytes, table.type.code, table.columns)
            case Angles(rope=rope):
                factors = None if rope.factors is None else addresses[rope.factors.name]
                return "angles", library.Angles(dst, factors, rope.base, rope.scale, rope.dims)
            case Linear():
                return "linear", self._linear(op, addresses)
            case Attention():
                qkv, angles = self._address(op.qkv), self._address(op.angles)
                return "attention", library.Attention(
                    dst, qkv, angles, self._states[op.state], op.heads, op.angles.width, op.scale
                )
            case Pick():
                return "pick", library.Pick(dst, self._address(op.src), op.src.width)
        raise ModelError(f"The CPU has no kernel for this model's {type(op).__name__} op.")

    def _linear(self, op: Linear, addresses: Mapping[str, int]) -> library.Linear:
        for weight in op.weights:
            _check_matrix(weight)
        matrices = [
            library.Matrix(addresses[w.name], w.row_bytes, w.type.code, w.rows) for w in op.weights
        ]
        return library.Linear(
            dst=self._address(op.dst),
            src=self._address(op.src),
            norm=None if op.norm is None else addresses[op.norm.weight.name],
            residual=None if op.residual is None else self._address(op.residual),
            weights=(library.Matrix * len(matrices))(*matrices),
            weight_count=len(matrices),
            columns=op.src.width,
            width=op.dst.width,
            gated=op.gated,
            per_output=op.dst.per_output,
            epsilon=0.0 if op.norm is None else op.norm.epsilon,
        )


def _check_matrix(matrix: Tensor) -> None:
    if matrix.type not in SUPPORTED or matrix.columns % max(
        COLUMN_MULTIPLE, matrix.type.block_size
    ):
        raise ModelError(
            f"The CPU cannot multiply {matrix.name}, {matrix.type.name} with {matrix.columns} "
            "columns. Use another quantization of the model."
        )


def _check_state(state: KvState, kv_type: str) -> None:
    size = state.head_size
    if size % 16 or size > MAX_HEAD_SIZE:
        raise ModelError(
            f"The model's head size is {size}; only multiples of 16 up to {MAX_HEAD_SIZE} are "
            "supported."
        )
    if kv_type == "q8_0" and size % 32:
        raise ModelError(
            f"A q8_0 KV cache needs a head size that is a multiple of 32, not {size}. "
            "Pass --kv-type f16."
        )
