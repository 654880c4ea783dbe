"""The threads that run the kernels of one instruction set."""

import ctypes
import os
import threading
import weakref
from collections.abc import Sequence

from ntransformer.devices.cpu import library
from ntransformer.devices.cpu.library import C
from ntransformer.devices.cpu.workspace import STACK_BYTES
from ntransformer.errors import DeviceError

TURN_NANOSECONDS = 200_000_000
"""After this long the kernels pause, since Python sees Ctrl-C only between two native calls."""


class Calls:
    """Kernels with their arguments, ready to run. It keeps the arguments alive."""

    def __init__(self, kernels: Sequence[int], arguments: Sequence[ctypes.Structure]) -> None:
        self._arguments = arguments
        pairs = zip(kernels, map(ctypes.addressof, arguments), strict=True)
        self.array = (C.Call * len(kernels))(*(C.Call(kernel=k, op=op) for k, op in pairs))


class Pool:
    def __init__(self, threads: int, isa: str) -> None:
        self._library = library.load()
        self.threads = threads
        self._isa = isa
        self._lock = threading.Lock()
        self.handle: int = self._library.nt_pool_open(threads, STACK_BYTES)
        if not self.handle:
            raise DeviceError(f"The system refused {threads} threads. Pass a lower --threads.")
        self._stop = weakref.finalize(self, _stop, self._library, self.handle, os.getpid())
        # At exit a daemon thread may still be inside a kernel.
        self._stop.atexit = False

    def prepare(self, calls: Sequence[tuple[str, ctypes.Structure]]) -> Calls:
        """Each call is a kernel's name and its arguments."""
        functions = (getattr(self._library, library.symbol(name, self._isa)) for name, _ in calls)
        kernels = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]
        return Calls(kernels, [arguments for _, arguments in calls])

    def run(self, step: ctypes.Structure, calls: Calls) -> None:
        """Returns when all are done. Other Python threads run meanwhile."""
        with self._lock:
            self._check_is_open()
            cursor, count = C.Cursor(), len(calls.array)
            while not self._library.nt_run(step, calls.array, count, cursor, TURN_NANOSECONDS):
                pass

    def serve(
        self, step: ctypes.Structure, server: ctypes.Structure, so_far: ctypes.Structure
    ) -> int:
        """As `nt_serve` does. Signals do not end it."""
        with self._lock:
            self._check_is_open()
            return int(self._library.nt_serve(step, server, so_far))

    def close(self) -> None:
        with self._lock:
            self._stop()

    def _check_is_open(self) -> None:
        if not self._stop.alive:
            raise DeviceError("The CPU device has been closed. Load the model again.")


def _stop(kernels: ctypes.CDLL, handle: int, owner: int) -> None:
    """A forked child has none of the threads, and would wait for them for ever."""
    if os.getpid() == owner:
        kernels.nt_pool_close(handle)
