"""A `Bus` with the software controller of controller.c on it, and a pretended BAR1."""

import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

import numpy as np

from ntransformer.hardware import gpu_nvme
from ntransformer.storage.files import FileReader
from ntransformer.storage.memory import HostBuffer, view
from ntransformer.storage.nvme.bar1 import Bar1
from ntransformer.storage.nvme.controller import Controller
from ntransformer.storage.nvme.raw_copy import RawCopy
from ntransformer.storage.nvme.reader import RawReader
from tests.emulation.build import CACHE

PAGE = 4096
NEVER = 2**63
HOST_ON_BUS = 1 << 60
SCRAMBLE = 5 * PAGE
_NUMBERS = """blocks block_shift mdts most_entries stride_shift scramble seed dma_allowed bad_block
    silent_after stray_after reads chains wraps reordered most_in_flight shutdowns"""


class _Shared(ctypes.Structure):
    _fields_ = (
        ("registers", ctypes.c_void_p),
        ("disk", ctypes.c_void_p),
        *((name, ctypes.c_uint64) for name in _NUMBERS.split()),
        ("ranges", ctypes.c_uint64 * 3 * 16),
        ("violation", ctypes.c_char * 256),
    )


@functools.cache
def _library():
    source = Path(__file__).with_name("controller.c")
    path = CACHE / f"controller-{hashlib.sha256(source.read_bytes()).hexdigest()[:20]}.so"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        command = ["gcc", "-O1", "-shared", "-fPIC", "-pthread", source, "-o", partial]
        subprocess.run(command, check=True, env={**os.environ, "LD_PRELOAD": ""})
        partial.replace(path)
    return ctypes.CDLL(str(path))


class SoftDrive:
    """Holds the files from block `lba` on. `state` has the faults to inject, and counters."""

    name, is_translated, is_mmio = "0000:01:00.0", False, False

    def __init__(self, paths, *, lba=0, block=512, mdts=5, entries=1024, stride_shift=0):
        self.paths, self.lba, self.closed = paths, lba, False
        contents = [path.read_bytes() for path in paths]
        padded = b"".join(data + bytes(-len(data) % PAGE) for data in contents)
        self.disk = np.frombuffer(bytearray(padded), np.uint8)
        self._bar = HostBuffer(4 * PAGE)
        self.registers = self._bar.array.data.cast("I")
        self._memory = ctypes.create_string_buffer(_library().controller_bytes())
        self.state = state = _Shared.from_buffer(self._memory)
        # Blocks before the model are never read, so a large `lba` needs no memory.
        state.registers, state.disk = (
            self._bar.address,
            (self.disk.ctypes.data - lba * block) % 2**64,
        )
        state.blocks, state.block_shift = lba + len(padded) // block, block.bit_length() - 1
        state.mdts, state.most_entries, state.stride_shift = mdts, entries, stride_shift
        state.bad_block = state.silent_after = state.stray_after = NEVER
        state.scramble = SCRAMBLE
        _library().controller_start(self._memory)

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.freeze()
        assert not self.state.violation
        assert failure[0] or (self.closed and self.is_stopped)

    def freeze(self):
        _library().controller_stop(self._memory)

    @property
    def is_stopped(self):
        return not self.state.dma_allowed and not self.registers[7] & 1

    def map(self, address, nbytes):
        assert address % PAGE == nbytes % PAGE == 0
        self._add_range(HOST_ON_BUS + address, address, nbytes)
        plain = np.arange(address, address + nbytes, PAGE, np.uint64) + np.uint64(HOST_ON_BUS)
        return plain ^ np.uint64(SCRAMBLE)

    def unmap(self, address):
        (row,) = (row for row in self.state.ranges if row[1] == address and row[2])
        row[2] = 0

    def allow_dma(self, allowed):
        self.state.dma_allowed = allowed

    def close(self):
        self.closed = True

    def _add_range(self, bus, host, nbytes):
        row = next(row for row in self.state.ranges if not row[2])
        row[0], row[1], row[2] = bus, host, nbytes


class SoftBar1:
    """Shows the real `Bar1` a window onto the memory it is asked about, if that is the host's."""

    START = 1 << 44

    def __init__(self, drive, upload):
        self._drive, self._upload = drive, upload

    def locate(self, address, nbytes):
        self._real = Bar1(np.frombuffer(view(address, nbytes), np.uint64), self.START, self._upload)
        self._drive._add_range(self.START, address, nbytes)
        return self._real.locate(address, nbytes) ^ np.uint64(SCRAMBLE)

    def flush(self):
        self._real.flush()

    def close(self):
        pass


def open_reader(drive, gpu=None, window=None):
    """With a `gpu`, its kernel submits the commands."""
    controller = Controller(drive)
    copy = RawCopy(drive.paths, drive.lba, controller.drive)
    driving = gpu and gpu_nvme.driven_by(gpu, controller)
    return RawReader(FileReader(drive.paths, direct=False), controller, copy, driving, window)
