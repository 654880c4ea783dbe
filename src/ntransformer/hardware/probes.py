"""Times each of the machine's pipes, with the code that will use it."""

import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING

import numpy as np

from ntransformer.devices.base import READ_PAST_END, Link
from ntransformer.devices.cpu.device import CpuDevice
from ntransformer.formats.quant import Q8_0
from ntransformer.formats.synth.random_blocks import random_rows
from ntransformer.formats.tensor import Tensor
from ntransformer.planning.packing import BLOCK, footprint, pack
from ntransformer.planning.rates import MANY_ROWS
from ntransformer.program.batch import Batch, Capacity, Span
from ntransformer.program.ops import Program, inputs, matrices, vectors
from ntransformer.storage.memory import HostBuffer
from ntransformer.storage.reader import Extent, Reader, Reading

if TYPE_CHECKING:
    from ntransformer.devices.cuda.device import CudaDevice

PROBE_SECONDS = 0.15
DISK_SECONDS = 1.5
DISK_PIECE = 4 << 20
DISK_PIECES_IN_FLIGHT = 24
MOST_COPIES = 256
MATRIX_WIDTHS = (4096, 1024, 256, 64)
PAUSES, PAUSE_SECONDS = 8, 2e-4


def median_seconds(work: Callable[[], object]) -> float:
    work()
    times: list[float] = []
    while len(times) < 3 or (sum(times) < PROBE_SECONDS and len(times) < 20):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def vram_rate(gpu: "CudaDevice", nbytes: int) -> float:
    passes = 8
    with gpu.borrow(nbytes) as address:
        return passes * nbytes / median_seconds(lambda: gpu.read(address, nbytes, passes))


def arithmetic_rate(gpu: "CudaDevice", nbytes: int) -> float:
    """Of a square matrix and half as many rows, which take six bytes a weight between them."""
    width = next((n for n in MATRIX_WIDTHS if 7 * n * n <= nbytes), MATRIX_WIDTHS[-1])
    weight, rows, passes = Tensor("probe", Q8_0, (width, width)), width // 2, 4
    with gpu.multiplying(weight, rows) as multiply:
        return passes * rows * width * width / median_seconds(lambda: multiply(passes))


class LinkProbe:
    def __init__(self, link: Link, target: int, source: HostBuffer) -> None:
        self._link, self._target, self._source = link, target, source
        self.nbytes = source.nbytes

    def submit(self) -> None:
        self._link.copy(self._target, self._source.address, self.nbytes)

    def copy(self, times: int = 1) -> None:
        for _ in range(times):
            self.submit()
        self._link.fence().wait()

    def rate(self) -> float:
        return self.nbytes / median_seconds(self.copy)


@contextmanager
def link_probe(gpu: "CudaDevice", nbytes: int) -> Iterator[LinkProbe]:
    source = HostBuffer(nbytes)
    source.array.fill(1)
    with ExitStack() as cleanup:
        if gpu.link.pin(source.address, source.nbytes):
            cleanup.callback(gpu.link.unpin, source.address)
        yield LinkProbe(gpu.link, cleanup.enter_context(gpu.borrow(source.nbytes)), source)


def unpinned_rate(gpu: "CudaDevice", nbytes: int) -> float:
    source = HostBuffer(nbytes)
    source.array.fill(1)
    with gpu.borrow(nbytes) as target:
        return LinkProbe(gpu.link, target, source).rate()


def pause_overhead(gpu: "CudaDevice") -> float:
    """The seconds that a pause between two copies takes beyond those it is asked for."""
    with link_probe(gpu, BLOCK) as link:

        def copy(pause: float) -> None:
            for _ in range(PAUSES):
                link.submit()
                if pause:
                    gpu.pause_link(pause)
            link.copy()

        added = median_seconds(lambda: copy(PAUSE_SECONDS)) - median_seconds(lambda: copy(0))
    return max(0.0, added / PAUSES - PAUSE_SECONDS)


def host_read_rate(cpu: CpuDevice, nbytes: int) -> float:
    memory = HostBuffer(nbytes)
    memory.array.fill(1)
    return max(cpu.read_rate(memory.address, nbytes) for _ in range(3))


class CpuProbe:
    """Multiplies random copies of one of the model's FFN groups: the rate depends on the type."""

    def __init__(self, cpu: CpuDevice, program: Program, ops: range, room: int) -> None:
        self._cpu, self._ops = cpu, program.ops[ops.start : ops.stop]
        tensors = [tensor for op in self._ops for tensor in (*matrices(op), *vectors(op))]
        stride = footprint(tensors)
        copies = max(1, min(MOST_COPIES, room // stride))
        self.nbytes = copies * sum(tensor.nbytes for tensor in tensors)
        self._memory = HostBuffer(copies * stride + READ_PAST_END)
        self._random = np.random.default_rng(0)
        for tensor, offset in zip(tensors, pack(tensors, 0, on_host=True).values(), strict=True):
            self._fill(tensor, offset)
        self._memory.array[stride : copies * stride].reshape(-1, stride)[:] = self._memory.array[
            :stride
        ]
        capacity = Capacity(rows=MANY_ROWS, outputs=1, sequences=1, context=MANY_ROWS, pages=0)
        self._executor = cpu.executor(Program(self._ops, (), (), self._ops[-1].dst), capacity)
        bases = (self._memory.address + copy * stride for copy in range(copies))
        self._subgraphs = [
            self._executor.bind(self._ops, pack(tensors, base, on_host=True)) for base in bases
        ]

    def _fill(self, tensor: Tensor, offset: int) -> None:
        rows = self._memory.array[offset : offset + tensor.nbytes].reshape(tensor.rows, -1)
        pattern = random_rows(tensor.type, 16, tensor.columns, self._random, tensor.columns**-0.5)
        for phase, row in enumerate(pattern):
            rows[phase :: len(pattern)] = row

    def begin(self, rows: int) -> None:
        self._executor.begin(Batch((Span((0,) * rows, 0, ()),)), np.empty((rows, 0), np.uint8))
        value = inputs(self._ops[0])[0]
        self._executor.write(value, self._random.standard_normal((rows, value.width), np.float32))

    def multiply(self) -> None:
        for subgraph in self._subgraphs:
            subgraph.run()

    def rate(self, rows: int) -> float:
        self.begin(rows)
        return self.nbytes / median_seconds(self.multiply)

    def read_rate(self) -> float:
        return max(self._cpu.read_rate(self._memory.address, self._memory.nbytes) for _ in range(3))

    def close(self) -> None:
        self._executor.close()


def rates_together(link: LinkProbe, link_rate: float, cpu: CpuProbe) -> tuple[float, float]:
    """Of the link and of the CPU, while both read RAM."""
    copies = max(2, min(100, round(2 * PROBE_SECONDS * link_rate / link.nbytes)))
    ended: list[float] = []

    def copy() -> None:
        try:
            link.copy(copies)
        finally:
            ended.append(time.perf_counter())

    cpu.begin(1)
    copier = threading.Thread(target=copy)
    started, passes = time.perf_counter(), 0
    copier.start()
    try:
        while not (ended and passes):
            cpu.multiply()
            passes += 1
        cpu_rate = passes * cpu.nbytes / (time.perf_counter() - started)
    finally:
        copier.join()
    return copies * link.nbytes / (ended[0] - started), cpu_rate


def disk_rate(reader: Reader, tensors: Sequence[Tensor]) -> float:
    """Reads the very tensors that will stream. Closes the reader."""
    buffer = HostBuffer(disk_room())
    buffer.array.fill(1)
    with closing(reader):
        nbytes, seconds = read_for_a_while(reader, tensors, buffer.address)
    return nbytes / seconds


def disk_room() -> int:
    return DISK_PIECES_IN_FLIGHT * (DISK_PIECE + BLOCK)


def read_for_a_while(reader: Reader, tensors: Iterable[Tensor], ring: int) -> tuple[int, float]:
    """The bytes and the seconds. The ring has `disk_room` bytes."""
    pieces = ((t, skip) for t in tensors for skip in range(0, t.nbytes, DISK_PIECE))
    in_flight: deque[Reading] = deque()
    started, total = time.perf_counter(), 0
    for index, (tensor, skip) in enumerate(pieces):
        if len(in_flight) == DISK_PIECES_IN_FLIGHT:
            in_flight.popleft().wait()
        if time.perf_counter() - started > DISK_SECONDS:
            break
        offset, nbytes = tensor.offset + skip, min(DISK_PIECE, tensor.nbytes - skip)
        base = ring + index % DISK_PIECES_IN_FLIGHT * (DISK_PIECE + BLOCK)
        extent = Extent(tensor.shard, offset, nbytes, base + offset % BLOCK)
        in_flight.append(reader.read([extent]))
        total += nbytes
    for reading in in_flight:
        reading.wait()
    return total, time.perf_counter() - started
