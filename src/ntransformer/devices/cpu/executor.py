"""Runs a program's ops on the pool. Everything is done by the time a call returns."""

import ctypes
from array import array
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.base import Fence, non_finite_logits
from ntransformer.devices.cpu.library import C
from ntransformer.devices.cpu.lowering import Lowering, check_state
from ntransformer.devices.cpu.pool import Calls, Pool
from ntransformer.devices.cpu.recurrent import RecurrentStates
from ntransformer.devices.cpu.workspace import lay_out_workspace
from ntransformer.devices.pages import PageTable
from ntransformer.errors import DeviceError
from ntransformer.program.batch import Batch, Capacity, Replay, Span, StepResult
from ntransformer.program.frames import FrameLayout
from ntransformer.program.mailbox import ANSWERED, EXPECTED, FORESEEN, POSTED
from ntransformer.program.ops import ClipHeads, DistanceBias, Experts, Op, Program, RopeTable, Value
from ntransformer.program.sampling import draw_token, rank_tokens
from ntransformer.storage.memory import HostBuffer, view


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

    def close(self) -> None:
        """Its calls go with it."""


class _Server:
    """It keeps the calls alive."""

    def __init__(
        self,
        jobs: Mapping[int, Calls],
        of_experts: Container[int],
        warm: Calls,
        addresses: Mapping[str, int],
    ) -> None:
        self._jobs, self._lists = jobs, (C.CallList * (1 + max(jobs)))()
        for number, calls in jobs.items():
            address, count = ctypes.addressof(calls.array), len(calls.array)
            self._lists[number] = C.CallList(
                calls=address, count=count, is_experts=number in of_experts
            )
        self.arguments = C.Server(
            posted=addresses[POSTED],
            answered=addresses[ANSWERED],
            expected=addresses[EXPECTED],
            foreseen=addresses[FORESEEN],
            jobs=ctypes.addressof(self._lists),
            warm=warm.array[0],
        )


class CpuExecutor:
    """It holds `weights`, so that dropping an open device frees nothing that is in use."""

    set_up_seconds = 0.0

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
        self._base = base = buffer.address
        room = buffer.array[layout.recurrents.start : layout.recurrents.stop]
        self._recurrent: RecurrentStates | None = RecurrentStates(pool, program, capacity, room)
        frames = FrameLayout.of(program, capacity.kv_type)
        self.pages = PageTable(frames, capacity, base + layout.kv)
        self._states = (C.Kv * len(program.states))()
        for kv, state, place in zip(self._states, program.states, frames.places, strict=True):
            kv.part, kv.in_frame = place.part, place.offset
            kv.heads, kv.head_size, kv.latent = state.heads, state.head_size, state.latent
            kv.quantized = capacity.kv_type == "q8_0"
        self._step = C.Step(
            pool=pool.handle,
            staging=base + layout.staging.start,
            staging_bytes=len(layout.staging),
            embeddings=base + layout.embeddings.start,
        )
        self._embedding_tables = program.tables
        placed = (isinstance(op, RopeTable | ClipHeads | DistanceBias) for op in program.every_op)
        self._has_spans = bool(any(placed) or program.states or program.recurrents)
        self._spans = (C.Span * 0)()
        self._batch = Batch(())
        self._tables = array("i")

    @property
    def capacity(self) -> Capacity:
        return self._capacity

    def bind(self, ops: Sequence[Op], addresses: Mapping[str, int]) -> CpuSubgraph:
        states = self._states[:], self._open_recurrent().arguments
        lowering = Lowering(self._base, self._layout, *states, self._embedding_tables, addresses)
        return CpuSubgraph(self, self._pool.prepare([lowering.call(op) for op in ops]))

    def server(
        self, jobs: Mapping[int, Sequence[Op]], addresses: Mapping[str, int]
    ) -> Callable[[Callable[[int], None]], float]:
        bound = {number: self.bind(ops, addresses).calls for number, ops in jobs.items()}
        of_experts = {number for number, ops in jobs.items() if isinstance(ops[0], Experts)}
        warm = self._pool.prepare([("warm_experts", C.WarmExperts())])
        server = _Server(bound, of_experts, warm, addresses)

        def serve(stand_in: Callable[[int], None]) -> float:
            self._open_memory()
            so_far, seconds = C.Served(), 0.0
            while job := self._pool.serve(self._step, server.arguments, so_far):
                began = perf_counter()
                stand_in(job)
                seconds += perf_counter() - began
            return seconds + float(so_far.busy) / 1e9

        return serve

    def begin(self, batch: Batch, embeddings: NDArray[np.uint8]) -> None:
        rows, capacity = batch.rows, self._capacity
        if rows > capacity.rows or len(batch.outputs) > capacity.outputs:
            raise ValueError(f"the batch exceeds {capacity}")
        if not all(0 <= row < rows for row in batch.outputs):
            raise ValueError("an output is not a row of the batch")
        spans, positions, lists = self._describe(batch) if self._has_spans else ([], [], [])
        imposed = self._imposed_choices(batch)
        if room := self._layout.embeddings:
            if embeddings.size != rows * len(room) // capacity.rows:
                raise ValueError("the embeddings are not each token's row of each table")
            self._open_memory()[room.start : room.stop][: embeddings.size] = embeddings.ravel()

        self._batch, self._spans = batch, (C.Span * len(spans))(*spans)
        self._tables = array("i", [*positions, *batch.outputs, *lists])
        self._tables.frombytes(imposed)
        step = self._step
        step.spans = ctypes.addressof(self._spans)
        step.positions = at = self._tables.buffer_info()[0]
        step.gathered = at = at + 4 * len(positions)
        step.lists = at = at + 4 * len(batch.outputs)
        step.routing = at + 4 * len(lists) if imposed else None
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
        for part, slots in enumerate(self.pages.slots(moves) if moves else ()):
            job = C.Moves(
                layers=ctypes.addressof(self._states),
                slots=slots.ctypes.data,
                layer_count=len(self._states),
                part=part,
                count=len(slots),
            )
            self.run(self._pool.prepare([("move_kv", job)]))

    def read_page(self, page: int) -> bytes:
        self._open_memory()
        return b"".join(
            view(at, size) if at else bytes(size) for at, size in self.pages.pieces(page)
        )

    def write_page(self, page: int, data: bytes) -> None:
        self._open_memory()
        left = memoryview(data)
        for address, size in self.pages.pieces(page):
            if address:
                view(address, size)[:] = left[:size]
            left = left[size:]

    def copy_frame(self, target: int, source: int) -> None:
        self._open_memory()
        ctypes.memmove(target, source, self.pages.layout.nbytes)

    def replay(self, paths: Sequence[Replay]) -> None:
        self._open_recurrent().replay(paths)

    def copy_state(self, target: int, source: int | None) -> None:
        self._open_recurrent().copy(target, source)

    def read_state(self, slot: int) -> bytes:
        return self._open_recurrent().read(slot)

    def write_state(self, slot: int, data: bytes) -> None:
        self._open_recurrent().write(slot, data)

    def read(self, value: Value, rows: range | None = None) -> NDArray[np.float32]:
        whole = self._rows(value)
        return (whole if rows is None else whole[rows.start : rows.stop]).copy()

    def write(self, value: Value, rows: NDArray[np.float32]) -> None:
        self._rows(value)[:] = rows

    def fence(self) -> Fence:
        return Reached()

    def wait_for(self, fence: Fence) -> None:
        fence.wait()

    def close(self) -> None:
        self._memory = self._recurrent = None

    def _open_memory(self) -> NDArray[np.uint8]:
        if self._memory is None:
            raise _closed()
        return self._memory

    def _open_recurrent(self) -> RecurrentStates:
        if self._recurrent is None:
            raise _closed()
        return self._recurrent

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

    def _describe(self, batch: Batch) -> tuple[list[ctypes.Structure], list[int], list[int]]:
        """The kernels' `Span`s, each row's position, and the lists that the spans point into."""
        spans: list[ctypes.Structure] = []
        positions: list[int] = []
        lists: list[int] = []
        recurrent, listed = self._open_recurrent(), self.pages.listed(batch.spans)
        self._frames = self.pages.addresses(listed)
        self._step.frames, self._step.listed_pages = self._frames.ctypes.data, len(listed.pages)
        for span, first_page in zip(batch.spans, listed.starts, strict=False):
            _check_shape(span)
            parents = span.parents or ()
            checkpoints = recurrent.checkpoints_of(span)
            described = C.Span(
                first_row=len(positions),
                rows=len(span.tokens),
                start=span.start,
                chain_length=span.chain_length,
                pages=first_page,
                parents=len(lists),
                checkpoints=len(lists) + len(parents),
                checkpoint_count=len(checkpoints) // 2,
                recurrent=span.recurrent,
                journal=span.journal,
            )
            spans.append(described)
            positions += span.positions()
            lists += (*parents, *checkpoints)
        return spans, positions, lists


def _check_shape(span: Span) -> None:
    if not span.tokens:
        raise ValueError("a span of the batch has no tokens")
    if (parents := span.parents) is not None and not (
        len(span.tokens) <= len(parents) <= span.end
        and all(-1 <= parent < node for node, parent in enumerate(parents))
    ):
        raise ValueError("a tree must hold all of its span's tokens, each after its parent")


def _closed() -> DeviceError:
    return DeviceError("The CPU executor has been closed. Load the model again.")
