"""Brings tensors from the file into host memory or onto the device."""

import logging
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Protocol

from ntransformer.devices.base import READ_PAST_END, Fence, Link
from ntransformer.formats.tensor import Tensor
from ntransformer.planning.packing import BLOCK, footprint
from ntransformer.program.rewrites import Requantized
from ntransformer.progress import Progress
from ntransformer.runtime.ration import RationedLink
from ntransformer.storage.memory import HostBuffer
from ntransformer.storage.reader import Extent, Reader, Reading

log = logging.getLogger(__name__)

PIECE = 8 << 20
PIECES_IN_FLIGHT = 16
"""Resident weights reach the GPU through this many pieces of pinned RAM, freed afterwards."""

FEWEST_PIECES = 3


class Requantizer(Protocol):
    def read(
        self, reader: Reader, matrix: Requantized, skip: int, nbytes: int, address: int
    ) -> Reading:
        """As if the matrix were in a file: `nbytes` of it, from byte `skip` on."""


class Loader:
    """Its host memory lasts until `cleanup` closes. `total` is the bytes that will be loaded."""

    def __init__(
        self,
        link: Link | None,
        reader: Reader,
        cleanup: ExitStack,
        progress: Progress,
        total: int,
        ram: int,
        requantizer: Requantizer | None,
    ) -> None:
        self._link, self._reader, self._cleanup = link, reader, cleanup
        self._ram, self._requantizer = ram, requantizer
        self._progress, self._done, self._total = progress, 0, total
        self._buffers: list[HostBuffer] = []
        cleanup.callback(self._buffers.clear)
        cleanup.callback(reader.cancel)
        self._pinning, self._pinned = True, set[int]()
        self._advance(0)

    def host_memory(self, nbytes: int) -> int:
        self._buffers.append(HostBuffer(nbytes + READ_PAST_END))
        return self._buffers[-1].address

    def pin(self, address: int, nbytes: int, until: ExitStack | None = None) -> bool:
        """Whether it is pinned."""
        if self._link is None or not self._pinning or not nbytes:
            return False
        if until is None and address in self._pinned:
            return True
        if self._link.pin(address, nbytes):
            self._pinned.update([address] * (until is None))
            (until or self._cleanup).callback(self._link.unpin, address)
            return True
        if not isinstance(self._link, RationedLink):
            self._pinning = False
            log.warning("The system refused to pin more RAM, so copies to the GPU will be slower.")
        return False

    def fill(self, tensors: Sequence[Tensor], addresses: Mapping[str, int]) -> Iterator[Tensor]:
        """Yields each tensor once it is in host memory, while the later ones are being read."""
        readings = [(t, self._read(t, 0, t.nbytes, addresses[t.name])) for t in tensors]
        for tensor, reading in readings:
            reading.wait()
            yield tensor
            self._advance(tensor.nbytes)

    def upload(self, link: Link, tensors: Sequence[Tensor], addresses: Mapping[str, int]) -> None:
        room = BLOCK + min(PIECE, max((footprint([tensor]) for tensor in tensors), default=0))
        count = max(FEWEST_PIECES, min(PIECES_IN_FLIGHT, self._ram // room))
        bounce = HostBuffer(count * room)
        free: deque[tuple[int, Fence | None]] = deque(
            (bounce.address + index * room, None) for index in range(count)
        )
        reading: deque[tuple[Reading, Extent, int]] = deque()

        def copy_oldest() -> None:
            read, extent, target = reading.popleft()
            read.wait()
            link.copy(target, extent.address, extent.nbytes)
            free.append((extent.address - extent.offset % BLOCK, link.fence()))
            self._advance(extent.nbytes)

        with ExitStack() as scope:
            self.pin(bounce.address, bounce.nbytes, scope)
            scope.callback(lambda: link.fence().wait())
            scope.callback(self._reader.cancel)
            for tensor, skip in ((t, skip) for t in tensors for skip in range(0, t.nbytes, PIECE)):
                # Two buffers are left to the copies, so that one is done by the time it is needed.
                if len(free) <= 2:
                    copy_oldest()
                buffer, copied = free.popleft()
                if copied is not None:
                    copied.wait()
                offset, nbytes = tensor.offset + skip, min(PIECE, tensor.nbytes - skip)
                extent = Extent(tensor.shard, offset, nbytes, buffer + offset % BLOCK)
                target = addresses[tensor.name] + skip
                reading.append((self._read(tensor, skip, nbytes, extent.address), extent, target))
            while reading:
                copy_oldest()

    def _advance(self, nbytes: int) -> None:
        self._done += nbytes
        self._progress("load", self._done, self._total)

    def _read(self, tensor: Tensor, skip: int, nbytes: int, address: int) -> Reading:
        if not isinstance(tensor, Requantized):
            return self._reader.read([Extent(tensor.shard, tensor.offset + skip, nbytes, address)])
        if self._requantizer is None:
            raise ValueError(f"{tensor.name} needs a requantizer")
        return self._requantizer.read(self._reader, tensor, skip, nbytes, address)
