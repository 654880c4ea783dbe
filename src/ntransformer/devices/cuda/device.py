"""A GPU as a `Device`."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager

from ntransformer.devices.base import READ_PAST_END, Link
from ntransformer.devices.cuda.executor import CudaExecutor
from ntransformer.devices.cuda.gpu import Gpu, Launch, Memory
from ntransformer.devices.cuda.lowering import READ_ALL
from ntransformer.program.batch import Capacity
from ntransformer.program.ops import Program
from ntransformer.progress import Progress, silent


class CudaDevice:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    @property
    def name(self) -> str:
        return self._gpu.traits.name

    @property
    def link(self) -> Link:
        return self._gpu.link

    def memory(self) -> Memory:
        return self._gpu.memory()

    def allocate(self, nbytes: int) -> int:
        return self._gpu.allocate(nbytes + READ_PAST_END)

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
        launch = Launch(READ_ALL, grid, 512, 0, struct.pack("<2Q", address, nbytes // 16))
        self._gpu.launch([launch] * times)
        self._gpu.synchronize()

    def executor(
        self, program: Program, capacity: Capacity, progress: Progress = silent
    ) -> CudaExecutor:
        return CudaExecutor(self._gpu, program, capacity, progress)

    def close(self) -> None:
        self._gpu.close()
