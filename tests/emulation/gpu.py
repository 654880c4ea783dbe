"""`Gpu`, `Graph` and `Link` on the host.

Queued work runs as late as it may: only when something waits for it. A missing fence therefore
shows as poison or stale data.
"""

import collections
import ctypes
import functools
import os
import random
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ntransformer.devices.cuda.gpu import INCLUDE_FOLDERS, Traits
from ntransformer.errors import BudgetError
from ntransformer.progress import silent
from tests.emulation.build import build_kernel, build_runtime

SMALL_CARD = Traits("Emulated GPU", multiprocessors=3, shared_bytes=99 << 10, dependent_launch=True)
MOST_ARGUMENT_BYTES = 4096
MOST_GRID = (2**31 - 1, 65535, 65535)


class KernelFault(AssertionError):
    """A bug in a kernel or its launch. Not a `DeviceError`, which some tests expect."""


class _Entry(ctypes.Structure):
    _fields_ = (
        ("call", ctypes.c_void_p),
        ("most_threads", ctypes.c_uint32),
        ("argument_bytes", ctypes.c_uint32),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.POINTER(_Entry)),
        ("arguments", ctypes.c_char_p),
        ("grid", ctypes.c_uint32 * 3),
        ("threads", ctypes.c_uint32),
        ("shared_bytes", ctypes.c_uint32),
    )


class _Fault(ctypes.Structure):
    _fields_ = (
        ("launch", ctypes.c_uint32),
        ("code_offset", ctypes.c_uint64),
        ("message", ctypes.c_char * 512),
    )


@functools.cache
def _runtime():
    library = ctypes.CDLL(str(build_runtime()), ctypes.RTLD_GLOBAL)
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    library.emulated_run.argtypes = (pointer, ctypes.c_uint32, ctypes.c_bool, size, pointer)
    library.emulated_run.restype = ctypes.c_bool
    library.emulated_allocate.argtypes = (size,)
    library.emulated_allocate.restype = pointer
    library.emulated_free.argtypes = (pointer, size)
    return library


@functools.cache
def _load(kernel, folders):
    path = build_kernel(kernel, folders)
    return path, _Entry.in_dll(ctypes.CDLL(str(path)), "emulated_entry")


def _source_lines(library, code_offset):
    if not code_offset or not shutil.which("addr2line"):
        return ""
    command = ["addr2line", "--inlines", "-e", library, hex(code_offset)]
    return subprocess.run(command, capture_output=True, text=True).stdout


@dataclass(frozen=True)
class _Fence:
    queue: "_Queue"
    position: int

    def wait(self):
        self.queue.run_until(self.position)


class _Queue:
    def __init__(self, lock):
        self._lock = lock
        self._work = collections.deque()
        self._done = 0

    def fence(self):
        with self._lock:
            return _Fence(self, self._done + len(self._work))

    def wait_for(self, fence):
        self.submit(fence.wait)

    def submit(self, function, *arguments):
        with self._lock:
            self._work.append(functools.partial(function, *arguments))

    def run_until(self, position):
        with self._lock:
            while self._done < position:
                self._done += 1
                self._work.popleft()()

    def abandon(self):
        with self._lock:
            self._done += len(self._work)
            self._work.clear()


class EmulatedLink(_Queue):
    def __init__(self, lock, check_range):
        super().__init__(lock)
        self._check_range = check_range
        self.pinned = {}

    def pin(self, address, nbytes):
        with self._lock:
            for start, size in self.pinned.items():
                if start < address + nbytes and address < start + size:
                    raise KernelFault(f"host memory at {address:#x} is pinned twice")
            self.pinned[address] = nbytes
        return True

    def unpin(self, address):
        with self._lock:
            self.fence().wait()
            del self.pinned[address]

    def reaches(self, address):
        return address in self.pinned

    def copy(self, dst, src, nbytes):
        self._check_range(dst, nbytes)
        self.submit(ctypes.memmove, dst, src, nbytes)

    def copy_back(self, dst, src, nbytes):
        self._check_range(src, nbytes)
        self.submit(ctypes.memmove, dst, src, nbytes)

    def pause(self, seconds):
        self.submit(time.sleep, seconds)


class EmulatedSideQueue(_Queue):
    def __init__(self, gpu):
        super().__init__(gpu._lock)
        self._gpu = gpu

    def launch(self, launches):
        self._gpu.launch(launches, self)

    def close(self):
        self.fence().wait()


class EmulatedGraph:
    def __init__(self, gpu, launches):
        self._gpu = gpu
        self._launches = launches

    def launch(self):
        if self._launches is None:
            raise KernelFault("a closed graph was launched")
        self._gpu.graph_launches += 1
        self._gpu.launch(self._launches)

    def close(self):
        self._launches = None


class EmulatedGpu(_Queue):
    """`seed` sets the order of blocks, warps and lanes. `folders` hold the kernels' sources."""

    pci_address = "0000:0a:00.0"

    def __init__(self, traits=SMALL_CARD, seed=0, folders=INCLUDE_FOLDERS):
        super().__init__(threading.RLock())
        self.traits = traits
        self.link = EmulatedLink(self._lock, self._check_range)
        self.allocations = {}
        """Bytes by address."""
        self.mapped = set()
        self.launched = collections.Counter()
        """How often each kernel was launched."""
        self.graph_launches = 0
        self._runtime = _runtime()
        self._random = random.Random(seed)
        self._folders = tuple(folders)

    def allocate(self, nbytes):
        if nbytes <= 0:
            raise KernelFault(f"the driver refuses to allocate {nbytes} bytes")
        address = self._runtime.emulated_allocate(nbytes)
        if not address:
            raise BudgetError(f"The emulated GPU has no room for {nbytes} bytes.")
        with self._lock:
            self.allocations[address] = nbytes
        return address

    def allocate_mapped(self, nbytes):
        address = self.allocate(nbytes)
        self.mapped.add(address)
        return address

    def free(self, address):
        with self._lock:
            if address not in self.allocations:
                raise KernelFault(f"{address:#x} is freed but not allocated")
            self.link.fence().wait()
            self.synchronize()
            self.mapped.discard(address)
            self._runtime.emulated_free(address, self.allocations.pop(address))

    def enter(self):
        pass

    def map_host(self, address, nbytes, *, mmio):
        if address % 4096 or nbytes % 4096:
            raise KernelFault(f"{nbytes} bytes at {address:#x} are not whole pages")
        self.link.pin(address, nbytes)
        return address

    def unmap_host(self, address):
        self.link.unpin(address)

    def side_queue(self):
        return EmulatedSideQueue(self)

    def zero(self, address, nbytes):
        self._check_range(address, nbytes)
        self.submit(ctypes.memset, address, 0, nbytes)

    def download(self, dst, src, nbytes):
        self._check_range(src, nbytes)
        self.synchronize()
        ctypes.memmove(dst, src, nbytes)

    def upload(self, dst, src, nbytes):
        self._check_range(dst, nbytes)
        self.synchronize()
        ctypes.memmove(dst, src, nbytes)

    def prepare(self, kernels, progress=silent):
        """Builds nothing, since a test launches few of the kernels that its program could need."""
        count = len(set(kernels))
        progress("compile", count, count)

    def launch(self, launches, queue=None):
        launches = tuple(launches)
        self._check(launches)
        self.launched.update(launch.kernel for launch in launches)
        (queue or self).submit(self._run, launches)

    def record(self, launches):
        self._check(launches)
        return EmulatedGraph(self, tuple(launches))

    def synchronize(self):
        self.fence().wait()

    def close(self):
        self.link.abandon()
        self.abandon()
        for address in list(self.allocations):
            self.free(address)

    def _check_range(self, address, nbytes):
        with self._lock:
            ranges = self.allocations.items()
            if not any(start <= address <= start + size - nbytes for start, size in ranges):
                raise KernelFault(f"{nbytes} bytes at {address:#x} are not in one allocation")

    def _check(self, launches):
        unseen = {launch.kernel for launch in launches} - self.launched.keys()
        if len(unseen) > 1:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
                list(pool.map(lambda kernel: _load(kernel, self._folders), unseen))
        for launch in launches:
            _, entry = _load(launch.kernel, self._folders)
            most_threads = min(entry.most_threads, 1024)
            size, most_shared = len(launch.arguments), self.traits.shared_bytes
            if not 0 < launch.threads <= most_threads:
                problem = f"{launch.threads} threads, but its bound is {most_threads}"
            elif not all(0 < n <= most for n, most in zip(launch.grid, MOST_GRID, strict=True)):
                problem = f"the grid {launch.grid}"
            elif not 0 <= launch.shared_bytes <= most_shared:
                problem = f"{launch.shared_bytes} shared bytes, but the card has {most_shared}"
            elif size != entry.argument_bytes or size > MOST_ARGUMENT_BYTES:
                problem = f"{size} bytes of arguments for a struct of {entry.argument_bytes}"
            else:
                continue
            raise KernelFault(f"{launch.kernel} is launched with {problem}")

    def _run(self, launches):
        table = (_Launch * len(launches))()
        for row, launch in zip(table, launches, strict=True):
            row.entry = ctypes.pointer(_load(launch.kernel, self._folders)[1])
            row.arguments, row.grid = bytes(launch.arguments), tuple(launch.grid)
            row.threads, row.shared_bytes = launch.threads, launch.shared_bytes
        fault, seed = _Fault(), self._random.getrandbits(64)
        overlap = self.traits.dependent_launch
        if self._runtime.emulated_run(table, len(table), overlap, seed, ctypes.byref(fault)):
            return
        self.abandon()
        launch = launches[fault.launch]
        raise KernelFault(
            f"{fault.message.decode()}\nin {launch.kernel}, grid {launch.grid}, "
            f"{launch.threads} threads, {launch.shared_bytes} shared bytes\n"
            + _source_lines(_load(launch.kernel, self._folders)[0], fault.code_offset)
        )
