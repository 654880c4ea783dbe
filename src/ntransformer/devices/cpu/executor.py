"""Runs a program's ops on the pool. Everything is done by the time a call returns."""

import ctypes
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.base import Fence, non_finite_logits
from ntransformer.devices.cpu import library
from ntransformer.devices.cpu.lowering import Lowering, check_state
from ntransformer.devices.cpu.pool import Calls, Pool
from ntransformer.devices.cpu.workspace import lay_out_workspace
from ntransformer.errors import DeviceError
from ntransformer.program.batch import PAGE_SIZE, Batch, Capacity, StepResult
from ntransformer.program.ops import Attention, Convolve, DeltaRule, Op, Program, RopeTable, Value
from ntransformer.program.sampling import draw_token, rank_tokens
from ntransformer.storage.memory import HostBuffer


class Reached:
    """The fence of a queue that never has work pending."""

    def wait(self) -> None:
        """Returns at once."""


@dataclass(frozen=True, slots=True)
class CpuSubgraph:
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
            check_state(state, capacity.kv_type)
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
        sequential = RopeTable | Attention | Convolve | DeltaRule
        self._has_spans = any(isinstance(op, sequential) for op in program.ops)
        self._batch = Batch(())
        self._tables = array("i")

    @property
    def capacity(self) -> Capacity:
        return self._capacity

    def bind(self, ops: Sequence[Op], addresses: Mapping[str, int]) -> CpuSubgraph:
        lowering = Lowering(self._base, self._layout, self._states, addresses)
        return CpuSubgraph(self, self._pool.prepare([lowering.call(op) for op in ops]))

    def begin(self, batch: Batch, embeddings: NDArray[np.uint8]) -> None:
        rows, capacity = batch.rows, self._capacity
        if rows > capacity.rows or len(batch.outputs) > capacity.outputs:
            raise ValueError(f"the batch exceeds {capacity}")
        if not all(0 <= row < rows for row in batch.outputs):
            raise ValueError("an output is not a row of the batch")
        spans, positions, lists = self._describe(batch) if self._has_spans else ([], [], [])
        imposed = self._imposed_choices(batch)
        if room := self._layout.embeddings:
            self._open_memory()[room.start : room.stop][: embeddings.size] = embeddings.ravel()

        self._batch = batch
        self._tables = array("i", [*spans, *positions, *batch.outputs, *lists])
        self._tables.frombytes(imposed)
        step = self._step
        step.spans = self._tables.buffer_info()[0]
        step.positions = (step.spans or 0) + 4 * len(spans)
        step.picked = (step.positions or 0) + 4 * len(positions)
        step.lists = (step.picked or 0) + 4 * len(batch.outputs)
        step.routing = (step.lists or 0) + 4 * len(lists) if imposed else None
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
        if not batch.ranked:
            return StepResult([draw_token(row, draw) for row, draw in rows])
        ranked = [rank_tokens(row, draw, batch.ranked) for row, draw in rows]
        return StepResult([best[0][0] for best in ranked], ranked)

    def move_kv(self, moves: Sequence[tuple[int, int]]) -> None:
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

    def read(self, value: Value, rows: range | None = None) -> NDArray[np.float32]:
        return self._rows(value)[slice(rows.start, rows.stop) if rows else slice(None)].copy()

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
            size = PAGE_SIZE * state.token_bytes(self._capacity.kv_type)
            yield self._open_memory()[start + page * size :][:size]

    def _rows(self, value: Value) -> NDArray[np.float32]:
        shape = (self._step.outputs if value.per_output else self._step.rows, value.width)
        return np.ndarray(shape, np.float32, self._open_memory().data, self._layout.values[value])

    def _imposed_choices(self, batch: Batch) -> bytes:
        if batch.routing is None or not (layers := self._program.experts):
            return b""
        chosen, first = batch.routing.chosen, layers[0]
        fits = chosen.shape == (len(layers), batch.rows, first.used)
        if not fits or not ((chosen >= 0) & (chosen < first.count)).all():
            raise ValueError("the batch's routing does not fit the program")
        return chosen.astype(np.int32).tobytes()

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
            if self._program.recurrents and (
                span.parents is not None or not 0 <= span.recurrent < self._capacity.states
            ):
                raise ValueError("a recurrent span must be a chain, with a state in the pool")
            spans += (len(positions), len(span.tokens), span.start, span.chain_length)
            spans += (len(lists), len(lists) + len(pages), span.recurrent)
            positions += span.positions()
            lists += (*pages, *(span.parents or ()))
        return spans, positions, lists
