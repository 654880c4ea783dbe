"""The processor as a device. It computes straight from host memory."""

import contextlib
import platform
import time
from pathlib import Path

from ntransformer.devices.base import READ_PAST_END, Link
from ntransformer.devices.cpu.executor import CpuExecutor
from ntransformer.devices.cpu.library import C, supported_isas
from ntransformer.devices.cpu.pool import Pool
from ntransformer.devices.cpu.workspace import workspace_bytes
from ntransformer.errors import DeviceError, InputError
from ntransformer.program.batch import Capacity
from ntransformer.program.ops import Program
from ntransformer.progress import Progress, silent
from ntransformer.storage.memory import HostBuffer

__all__ = ["CpuDevice", "supported_isas", "workspace_bytes"]


class CpuDevice:
    """`threads` counts the calling one. `isa` forces an instruction set in place of the best."""

    def __init__(self, threads: int, isa: str | None = None) -> None:
        if threads < 1:
            raise InputError(f"--threads must be at least 1, not {threads}.")
        supported = supported_isas()
        if isa is not None and isa not in supported:
            raise DeviceError(
                f"This processor cannot run the {isa} kernels. Choose from {', '.join(supported)}."
            )
        self.threads = threads
        self.isa = isa or supported[-1]
        self._pool = Pool(threads, self.isa)
        self._buffers: list[HostBuffer] = []

    @property
    def name(self) -> str:
        with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
            for line in lines:
                if line.startswith("model name"):
                    return line.partition(":")[2].strip()
        return f"{platform.machine()} processor"

    @property
    def link(self) -> Link | None:
        return None

    def allocate(self, nbytes: int) -> int:
        self._buffers.append(HostBuffer(nbytes + READ_PAST_END))
        return self._buffers[-1].address

    def allocate_mapped(self, nbytes: int) -> int:
        return self.allocate(nbytes)

    def free(self, address: int) -> None:
        self._buffers[:] = (buffer for buffer in self._buffers if buffer.address != address)

    def executor(
        self, program: Program, capacity: Capacity, progress: Progress = silent
    ) -> CpuExecutor:
        return CpuExecutor(self._pool, self._buffers, program, capacity)

    def read_rate(self, address: int, nbytes: int) -> float:
        """Bytes per second of one pass of all threads over that memory."""
        calls = self._pool.prepare([("read", C.Memory(data=address, bytes=nbytes))])
        step = C.Step(pool=self._pool.handle)
        start = time.perf_counter()
        self._pool.run(step, calls)
        return nbytes / (time.perf_counter() - start)

    def close(self) -> None:
        self._pool.close()
        self._buffers.clear()
