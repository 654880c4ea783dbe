"""GPUDirect Storage: reads from an ordinary file that land in VRAM.

Where cuFile cannot do that it copies through the host and says nothing, which is slower than our
own reads. Only its statistics tell, so one real read into the real ring decides.
"""

import contextlib
import ctypes
import importlib
import logging
import struct
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ntransformer.errors import StorageError, first_line
from ntransformer.storage.files import BLOCK, FileReader, OpenFile
from ntransformer.storage.read_queue import NOT_DIRECT, Chunk

log = logging.getLogger(__name__)

BINDINGS = "cuda.bindings.cufile"
OPAQUE_FD = 1
PER_GPU_LEVEL = 3
PROBE_BYTES = 1 << 20
STATISTICS_BYTES = 1 << 16
"""Well above the struct's size, which grows from one release of the library to the next."""


class _UnusableError(Exception):
    pass


class CufileReader(FileReader):
    """Falls back to direct reads, and then `refusal` says why.

    `enter` makes the GPU's context the calling thread's.
    """

    def __init__(
        self, paths: Sequence[Path], enter: Callable[[], None], *, quiet: bool = False
    ) -> None:
        self.refusal: str | None = None
        self._enter = enter
        self._cufile: Any = None
        self._handles: dict[OpenFile, int] = {}
        self._ring = range(0)
        self._attached = ExitStack()
        super().__init__(paths, direct=True, quiet=quiet)

    def attach_device(self, address: int, nbytes: int) -> bool:
        try:
            self._open(address, nbytes)
            self._probe(address, min(nbytes, PROBE_BYTES))
        except _UnusableError as error:
            self.detach()
            self.refusal = str(error)
            if not self._quiet:
                log.warning("No GPUDirect Storage (%s); using direct reads.", error)
            return False
        self._ring = range(address, address + nbytes)
        log.info("GPUDirect Storage reads peer to peer.")
        return True

    def attach_host(self, address: int, nbytes: int) -> None:
        """Direct reads need no preparing."""

    def detach(self) -> None:
        self.cancel()
        self._ring = range(0)
        self._attached.close()

    def close(self) -> None:
        self.detach()
        super().close()

    def _open(self, address: int, nbytes: int) -> None:
        self._enter()
        try:
            cufile = self._cufile = importlib.import_module(BINDINGS)
            cufile.get_version()
        except Exception as error:
            raise _UnusableError("libcufile is missing: pip install nvidia-cufile") from error
        self._call("cuFile did not start", "driver_open")
        self._on_detach("driver_close")
        for file in self._files:
            if file.direct is None:
                raise _UnusableError(f"{file.path} cannot be read with O_DIRECT")
            description = ctypes.create_string_buffer(
                struct.pack("i4xi4xQ", OPAQUE_FD, file.direct, 0)
            )
            self._handles[file] = self._call(
                f"cuFile refuses the drive or file system of {file.path}",
                "handle_register",
                ctypes.addressof(description),
            )
            self._on_detach("handle_deregister", self._handles[file])
        self._call(
            "cuFile cannot open this GPU's memory to a drive", "buf_register", address, nbytes, 0
        )
        self._on_detach("buf_deregister", address)

    def _probe(self, address: int, nbytes: int) -> None:
        blind = "this cuFile has no statistics to tell peer-to-peer from compatibility mode by"
        self._call(blind, "set_stats_level", PER_GPU_LEVEL)
        self._on_detach("set_stats_level", 0)
        self._call(blind, "stats_start")
        # Shards may lie on different drives.
        for file in self._files:
            before = self._reads(blind)
            self._call("a trial read failed", "read", self._handles[file], address, nbytes, 0, 0)
            peer, bounced = (b - a for a, b in zip(before, self._reads(blind), strict=True))
            if bounced or not peer:
                raise _UnusableError(
                    "cuFile is in compatibility mode, and copies through the host: peer-to-peer "
                    "needs a data-centre GPU, ext4 or XFS on NVMe, and nvidia-fs or P2PDMA"
                )
        self._call(blind, "set_stats_level", 0)

    def _reads(self, failure: str) -> tuple[int, int]:
        """How many so far went peer to peer, and how many through the host."""
        room = ctypes.create_string_buffer(STATISTICS_BYTES)
        self._call(failure, "get_stats_l3", ctypes.addressof(room))
        try:
            statistics = self._cufile.StatsLevel3.from_ptr(ctypes.addressof(room))
            gpus = [statistics.per_gpu_stats[index] for index in range(statistics.num_gpus)]
            peer = sum(int(gpu.n_p2p_reads) + int(gpu.n_nvfs_reads) for gpu in gpus)
            return peer, sum(int(gpu.n_posix_reads) for gpu in gpus)
        except (AttributeError, IndexError, TypeError) as error:
            raise _UnusableError(failure) from error

    def _call(self, failure: str, function: str, *arguments: object) -> Any:
        # The bindings raise several unrelated types, by release and by what is missing.
        try:
            return getattr(self._cufile, function)(*arguments)
        except Exception as error:
            raise _UnusableError(f"{failure}: {first_line(error)}") from error

    def _on_detach(self, function: str, *arguments: object) -> None:
        def undo() -> None:
            with contextlib.suppress(Exception):
                self._enter()
                getattr(self._cufile, function)(*arguments)

        self._attached.callback(undo)

    def _descriptor(self, file: OpenFile, address: int) -> int:
        return NOT_DIRECT if address in self._ring else super()._descriptor(file, address)

    def _fill(self, file: OpenFile, chunk: Chunk, code: int) -> None:
        _, offset, needed, address = chunk
        if address not in self._ring:
            super()._fill(file, chunk, code)
            return
        self._enter()
        ring, whole = self._ring.start, -(-needed // BLOCK) * BLOCK
        try:
            count = self._cufile.read(self._handles[file], ring, whole, offset, address - ring)
        except Exception as error:
            raise StorageError(
                f"Reading {file.path} through cuFile failed: {first_line(error)}. "
                "Check the drive, or use --io direct."
            ) from error
        # Older bindings drop the count. A file that was cut short still shows by its size.
        if count is not None and count < needed:
            raise file.changed()
