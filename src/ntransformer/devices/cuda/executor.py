"""Runs a program's steps on a GPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import takewhile
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.base import Fence, non_finite_logits
from ntransformer.devices.cuda import lowering
from ntransformer.devices.cuda.attention import takes_tall_tiles, widest_group
from ntransformer.devices.cuda.gpu import STRUCTS, Gpu, Graph, Launch
from ntransformer.devices.cuda.planes import KvPlanes
from ntransformer.devices.cuda.states import RecurrentStates
from ntransformer.devices.cuda.step import WIDE_ROWS, Shape, StepWriter
from ntransformer.devices.cuda.workspace import lay_out
from ntransformer.devices.pages import PageTable
from ntransformer.errors import ModelError
from ntransformer.program.batch import MAX_RANKED, Batch, Capacity, Replay, StepResult
from ntransformer.program.mailbox import POSTED
from ntransformer.program.ops import Op, Program, Value
from ntransformer.progress import Progress
from ntransformer.storage.memory import view

SHAPES_KEPT = 8
FEWEST_FOR_GRAPH = 16
EXCHANGE_BYTES = 1 << 20
CHOICE = np.dtype(STRUCTS.Choice)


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
        # Beside the CPU's work, launches take a core from it or keep the GPU waiting.
        self._fewest_for_graph = 2 if POSTED in addresses else FEWEST_FOR_GRAPH

    def run(self) -> None:
        executor = self._executor
        lowered = self._by_shape.pop(shape := executor.shape, None)
        if lowered is not None and (
            lowered.graph or len(lowered.launches) < self._fewest_for_graph
        ):
            self._launch(shape, lowered)
            return
        began = perf_counter()
        if lowered is None:
            if len(self._by_shape) == SHAPES_KEPT:
                self._by_shape.pop(next(iter(self._by_shape))).close()
            lowered = _Lowered(executor.lower(self._ops, self._addresses))
        else:
            # Recording costs more than launching, and most prompt lengths never come again.
            lowered.graph = self._gpu.record(lowered.launches)
        # A first launch is set-up too: it loads the kernels, or uploads the graph.
        self._launch(shape, lowered)
        executor.set_up_seconds += perf_counter() - began

    def _launch(self, shape: Shape, lowered: _Lowered) -> None:
        self._by_shape[shape] = lowered
        if lowered.graph is None:
            self._gpu.launch(lowered.launches)
        else:
            lowered.graph.launch()

    def close(self) -> None:
        while self._by_shape:
            self._by_shape.popitem()[1].close()
        self._executor.subgraphs.discard(self)


class CudaExecutor:
    def __init__(
        self, gpu: Gpu, program: Program, capacity: Capacity, progress: Progress, link_rate: float
    ) -> None:
        group = widest_group(program)
        if group > WIDE_ROWS:
            raise ModelError(
                f"The GPU takes at most {WIDE_ROWS} heads to a KV head. Use --device cpu."
            )
        gpu.prepare(lowering.kernels_for(program, capacity, gpu.traits), progress)
        self._gpu = gpu
        workspace = lay_out(program, capacity)
        step_bytes = workspace.kv - workspace.step
        self._base = base = gpu.allocate(workspace.nbytes)
        gpu.zero(base + workspace.counters, workspace.step - workspace.counters)
        self._lower = partial(lowering.Lowering, program, capacity, gpu.traits, base, link_rate)
        self._lowering = self._own = self._borrowing = self._lower()
        self.pages = PageTable(self._own.frames, capacity, base + workspace.kv)
        planes = KvPlanes(program, self._own.frames, capacity.kv_type)

        # Host memory that kernels reach: the step, values in transit, the draws and the planes.
        choice_bytes = CHOICE.itemsize * MAX_RANKED * capacity.outputs
        self._step = gpu.allocate_mapped(
            step_bytes + EXCHANGE_BYTES + choice_bytes + len(planes.table)
        )
        self._exchange = self._step + step_bytes
        self._choices = self._exchange + EXCHANGE_BYTES
        view(self._choices + choice_bytes, len(planes.table))[:] = planes.table
        self._moves = partial(planes.moves, self._choices + choice_bytes)
        self._exchanged = np.frombuffer(view(self._exchange, EXCHANGE_BYTES), np.uint8)
        self._drawn = np.frombuffer(view(self._choices, choice_bytes), CHOICE)

        self._states = states = RecurrentStates(gpu, program, capacity, base + workspace.recurrents)
        self.capacity = replace(capacity, checkpoints=len(states.checkpoints.slots))
        self._replayed = base + workspace.replayed
        if program.recurrents:
            # No op writes the gaps between states, and they end up in saved prompts.
            gpu.zero(base + workspace.recurrents, workspace.replayed - workspace.recurrents)
            self._upload(self._replayed, np.frombuffer(states.table, np.uint8))
        embedding_bytes = [table.row_bytes for table in program.tables]
        kv_heads = min((state.heads for state in program.states), default=1)
        tall_tiles = -(-gpu.traits.multiprocessors * 7 // 8 // kv_heads)
        tall_tiles = tall_tiles if takes_tall_tiles(program) else capacity.rows + 1
        self._writer = StepWriter(
            view(self._step, step_bytes), group, embedding_bytes, states, self.pages, tall_tiles
        )

        # The GPU idles while these are made, and decoding asks for the same few again and again.
        at, sections, step, choices = (
            self._own.step,
            self._writer.sections,
            self._step,
            self._choices,
        )
        self._fetching = lru_cache(64)(lambda nbytes: [lowering.copy(at, step, nbytes)])
        self._sampling = lru_cache(64)(
            lambda lower, shape, ranked: [
                lower.sample(shape.outputs, ranked, sections(shape), choices)
            ]
        )

        self.set_up_seconds = 0.0
        self.shape = Shape()
        self._batch = Batch(())
        self._idle = True
        self.subgraphs: set[_Subgraph] = set()

    def fence(self) -> Fence:
        return self._gpu.fence()

    def wait_for(self, fence: Fence) -> None:
        self._gpu.wait_for(fence)

    def borrow_from(self, address: int) -> None:
        self._borrowing = self._lower(address)

    def bind(self, ops: Sequence[Op], addresses: Mapping[str, int]) -> _Subgraph:
        self.subgraphs.add(subgraph := _Subgraph(self, self._gpu, ops, addresses))
        return subgraph

    def lower(self, ops: Sequence[Op], addresses: Mapping[str, int]) -> list[Launch]:
        """For the batch that has begun."""
        sections = self._writer.sections(self.shape)
        return list(self._lowering.launches(ops, addresses, self.shape, sections))

    def begin(self, batch: Batch, embeddings: NDArray[np.uint8]) -> None:
        if not self._idle:
            self._gpu.synchronize()
        self._idle, self._batch = False, batch
        self.shape, nbytes = self._writer.write(batch, embeddings)
        self._lowering = self._borrowing if self.capacity.borrows(self.shape.rows) else self._own
        self._gpu.launch(self._fetching(nbytes))

    def finish(self) -> StepResult:
        outputs, ranked = self.shape.outputs, max(1, self._batch.ranked)
        if outputs:
            self._gpu.launch(self._sampling(self._lowering, self.shape, ranked))
        self._gpu.synchronize()
        self._idle = True
        choices = self._drawn[: outputs * ranked].tolist()
        tokens = [token for token, _ in choices[::ranked]]
        if -1 in tokens:
            raise non_finite_logits()
        if not self._batch.ranked:
            return StepResult(tokens)
        lists = (choices[first : first + ranked] for first in range(0, len(choices), ranked))
        return StepResult(tokens, [list(takewhile(lambda c: c[0] >= 0, each)) for each in lists])

    def move_kv(self, moves: Sequence[tuple[int, int]]) -> None:
        if moves and (launches := list(self._moves(self.pages.slots(moves)))):
            self._gpu.launch(launches)

    def read_page(self, page: int) -> bytes:
        self._gpu.synchronize()
        data = left = np.zeros(self.pages.layout.page_bytes, np.uint8)
        for address, size in self.pages.pieces(page):
            if address in self.pages.far:
                left[:size] = view(address, size)
            elif address:
                self._gpu.download(left.ctypes.data, address, size)
            left = left[size:]
        return data.tobytes()

    def write_page(self, page: int, data: bytes) -> None:
        left = np.frombuffer(data, np.uint8)
        for address, size in self.pages.pieces(page):
            if address:
                self._upload(address, left[:size])
            left = left[size:]

    def copy_frame(self, target: int, source: int) -> None:
        self._gpu.launch([lowering.copy(target, source, self.pages.layout.nbytes)])

    def replay(self, paths: Sequence[Replay]) -> None:
        if launches := list(self._states.replay(paths, self._replayed)):
            self._gpu.launch(launches)

    def copy_state(self, target: int, source: int | None) -> None:
        if nbytes := self._states.layout.slot_bytes:
            at = self._states.addresses([target] if source is None else [target, source])
            origin = None if source is None else at[source]
            self._gpu.launch([lowering.copy(at[target], origin, nbytes)])

    def read_state(self, slot: int) -> bytes:
        self._gpu.synchronize()
        return self._states.checkpoints.on_host(slot).tobytes()

    def write_state(self, slot: int, data: bytes) -> None:
        self._gpu.synchronize()
        self._states.checkpoints.on_host(slot)[:] = data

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
            for subgraph in list(self.subgraphs):
                subgraph.close()
            self._gpu.free(self._base)
            self._gpu.free(self._step)
            # Freeing has waited for all kernels, so none is still writing a checkpoint.
            self._states.checkpoints.close()
            self._base = 0

    def _upload(self, target: int, data: NDArray[np.uint8]) -> None:
        for skip in range(0, len(data), EXCHANGE_BYTES):
            piece = data[skip : skip + EXCHANGE_BYTES]
            # A queued kernel may still be reading what was there.
            self._gpu.synchronize()
            self._exchanged[: len(piece)] = piece
            self._gpu.launch([lowering.copy(target + skip, self._exchange, len(piece))])
