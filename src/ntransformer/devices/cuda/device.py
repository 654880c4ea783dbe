"""A GPU as a `Device`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.base import READ_PAST_END, Link
from ntransformer.devices.cuda import linear
from ntransformer.devices.cuda.executor import CudaExecutor
from ntransformer.devices.cuda.gpu import STRUCTS, Gpu, Launch, Memory
from ntransformer.devices.cuda.lowering import READ_ALL
from ntransformer.devices.cuda.nvme import NvmeKernel, QueueLayout
from ntransformer.devices.cuda.slow_link import SlowLink
from ntransformer.devices.cuda.workspace import staged_bytes
from ntransformer.formats.tensor import Tensor
from ntransformer.program.batch import Capacity
from ntransformer.program.memory import align
from ntransformer.program.ops import Linear, Program, Value
from ntransformer.progress import Progress, silent


class CudaDevice:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._slow_link: SlowLink | None = None

    @property
    def name(self) -> str:
        return self._gpu.traits.name

    @property
    def link(self) -> Link:
        return self._slow_link or self._gpu.link

    @property
    def slowed_to(self) -> float | None:
        return self._slow_link.rate if self._slow_link else None

    def pause_link(self, seconds: float) -> None:
        self._gpu.link.pause(seconds)

    def slow_link(self, rate: float, real: float, overhead: float) -> None:
        """Holds `link` to a rate below its `real` one. `overhead` is that of `pause_link`."""
        self._slow_link = SlowLink(self._gpu.link, rate, real, overhead)

    @property
    def pci_address(self) -> str:
        return self._gpu.pci_address

    def enter(self) -> None:
        self._gpu.enter()

    def memory(self) -> Memory:
        return self._gpu.memory()

    def allocate(self, nbytes: int) -> int:
        return self._gpu.allocate(nbytes + READ_PAST_END)

    def allocate_mapped(self, nbytes: int) -> int:
        return self._gpu.allocate_mapped(nbytes)

    def free(self, address: int) -> None:
        self._gpu.free(address)

    @contextmanager
    def borrow(self, nbytes: int) -> Iterator[int]:
        """Memory for a measurement."""
        address = self._gpu.allocate(nbytes)
        try:
            yield address
        finally:
            self._gpu.free(address)

    def read(self, address: int, nbytes: int, times: int) -> None:
        """Reads the memory as quickly as the card can, and waits."""
        grid = (2 * self._gpu.traits.multiprocessors, 1, 1)
        arguments = bytes(STRUCTS.ReadAll(memory=address, count=nbytes // 16))
        self._gpu.launch([Launch(READ_ALL, grid, 512, 0, arguments)] * times)
        self._gpu.synchronize()

    @contextmanager
    def multiplying(self, weight: Tensor, rows: int) -> Iterator[Callable[[int], None]]:
        """For a measurement: multiplies so many times, by zeros, and waits."""
        op = Linear(Value(0, weight.columns), (weight,), Value(1, weight.rows))
        sizes = (weight.nbytes + READ_PAST_END, 4 * rows * weight.columns, 4 * rows * weight.rows)
        *offsets, nbytes = accumulate(map(align, (*sizes, staged_bytes(rows, weight.columns))))
        with self.borrow(nbytes) as base:
            self._gpu.zero(base, nbytes)
            src, dst, staged = (base + offset for offset in offsets)
            buffers, traits = linear.Buffers(src, 0, 0, dst, staged), self._gpu.traits
            stage, matmul = linear.launches(op, rows, buffers, {weight.name: base}, traits)

            def multiply(times: int) -> None:
                self._gpu.launch([stage, *[matmul] * times])
                self._gpu.synchronize()

            yield multiply

    def upload(self, dst: int, src: int, nbytes: int) -> None:
        """Copies from the host, and waits."""
        self.link.copy(dst, src, nbytes)
        self.link.fence().wait()

    def nvme_kernel(
        self, queue: QueueLayout, pages: NDArray[np.uint64], patience_seconds: float
    ) -> NvmeKernel:
        return NvmeKernel(self._gpu, queue, pages, patience_seconds)

    def executor(
        self, program: Program, capacity: Capacity, progress: Progress = silent
    ) -> CudaExecutor:
        return CudaExecutor(self._gpu, program, capacity, progress, self.slowed_to or math.inf)

    def close(self) -> None:
        self._gpu.close()
