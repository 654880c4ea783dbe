"""Reserves each tier's memory and fills it from the file."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.base import READ_PAST_END, WEIGHT_ALIGNMENT, Device, Fence, Link
from ntransformer.formats.tensor import Tensor
from ntransformer.planning.packing import BLOCK, footprint, pack
from ntransformer.planning.placement import Placement, Tier
from ntransformer.planning.schedule import Slot
from ntransformer.program.ops import matrices, vectors
from ntransformer.program.rewrites import Requantized
from ntransformer.progress import Progress
from ntransformer.runtime.requantizer import Requantizer
from ntransformer.storage.memory import HostBuffer, view
from ntransformer.storage.reader import Extent, Reader, Reading, RingReader

log = logging.getLogger(__name__)

PIECE = 8 << 20
PIECES_IN_FLIGHT = 16
"""Resident weights reach the GPU through this many pieces of pinned RAM, freed afterwards."""

FEWEST_PIECES = 3


def extents(tensors: Iterable[Tensor], addresses: Mapping[str, int]) -> list[Extent]:
    return [Extent(t.shard, t.offset, t.nbytes, addresses[t.name]) for t in tensors]


class Weights:
    """`on_device` and `on_host` give addresses by name. With no GPU they are the same."""

    def __init__(
        self,
        placement: Placement,
        device: Device,
        reader: Reader,
        cleanup: ExitStack,
        progress: Progress,
        stand_ins: Sequence[Tensor] = (),
        requantizer: Requantizer | None = None,
    ) -> None:
        self._link, self._reader, self._cleanup = device.link, reader, cleanup
        self._requantizer = requantizer
        self._buffers: list[HostBuffer] = []
        cleanup.callback(self._buffers.clear)
        cleanup.callback(reader.cancel)
        self._pinning = True

        program = placement.program
        self._table, self._ops = program.table, program.ops
        in_ram = [matrices(program.ops[op]) for op in placement.ops_in(Tier.RAM)]
        in_vram = [t for op in placement.ops_in(Tier.VRAM) for t in matrices(program.ops[op])]
        host = [tensor for tensors in in_ram for tensor in tensors]
        if placement.table_tier == Tier.RAM:
            host.append(self._table)
        if self._link is None:
            host += (*program.vectors, *stand_ins)
        else:
            in_vram += (*program.vectors, *stand_ins)
            # The CPU needs the norms of what it may compute: a few kilobytes a layer.
            host += [t for op in placement.ops_in(Tier.RAM) for t in vectors(program.ops[op])]
        host = list(dict.fromkeys(host))

        total, done = sum(tensor.nbytes for tensor in (*in_vram, *host)), 0

        def advance(nbytes: int) -> None:
            nonlocal done
            done += nbytes
            progress("load", done, total)

        advance(0)
        self.link_ring = 0
        self.landing: frozenset[int] = frozenset()
        """The ops whose matrices go from the disk straight into the ring in VRAM."""
        direct = reader if placement.disk_ring and isinstance(reader, RingReader) else None
        if self._link is None:
            self.disk_ring = device.allocate(placement.disk_ring) if placement.disk_ring else 0
            self.on_host = self.on_device = pack(
                host, device.allocate(footprint(host)), on_host=True
            )
        else:
            # One allocation, because the driver rounds each up to 2 MiB.
            slack = BLOCK if direct else 0
            self.link_ring = device.allocate(placement.link_ring + footprint(in_vram) + slack)
            self.link_ring += -self.link_ring % BLOCK if direct else 0
            self.on_device = pack(in_vram, self.link_ring + placement.link_ring, on_host=False)
            self._upload(self._link, in_vram, placement.budget.ram, advance)
            if direct and _can_land(placement, direct, self.link_ring):
                self.landing = frozenset(placement.ops_in(Tier.DISK))
            staging = 0 if self.landing else placement.disk_ring
            self.disk_ring = self._host_memory(staging)
            self._pin(self.disk_ring, staging)
            self.on_host = pack(host, self._host_memory(footprint(host)), on_host=True)
        if direct:
            cleanup.callback(direct.detach)
            if not self.landing:
                direct.attach_host(self.disk_ring, placement.disk_ring)

        readings = [(t, self._read(t, 0, t.nbytes, self.on_host[t.name])) for t in host]
        # Pinning op by op overlaps the reads, and pins what it can if the system has a limit.
        last_of = {tensors[-1]: tensors for tensors in in_ram}
        for tensor, reading in readings:
            reading.wait()
            if tensors := last_of.get(tensor):
                self._pin(self.on_host[tensors[0].name] // BLOCK * BLOCK, footprint(tensors))
            advance(tensor.nbytes)

    def in_slot(self, slot: Slot) -> dict[str, int]:
        """Where a streamed op finds its matrices, in the ring that the device computes from."""
        tensors = matrices(self._ops[slot.op])
        if self._link is None:
            return pack(tensors, self.disk_ring + slot.offset, on_host=True)
        return pack(tensors, self.link_ring + slot.offset, on_host=slot.op in self.landing)

    def embeddings(self, tokens: Sequence[int]) -> NDArray[np.uint8]:
        """The tokens' rows of the table, from RAM if it is there and else from the file."""
        table, size = self._table, self._table.row_bytes
        address = self.on_host.get(table.name)
        if address is None:
            read = self._reader.read_small
            rows = b"".join(read(table.shard, table.offset + t * size, size) for t in tokens)
            return np.frombuffer(rows, np.uint8).reshape(-1, size)
        whole = np.frombuffer(view(address, table.nbytes), np.uint8).reshape(-1, size)
        return whole.take(tokens, axis=0)

    def _read(self, tensor: Tensor, skip: int, nbytes: int, address: int) -> Reading:
        if not isinstance(tensor, Requantized):
            return self._reader.read([Extent(tensor.shard, tensor.offset + skip, nbytes, address)])
        if self._requantizer is None:
            raise ValueError(f"{tensor.name} needs a requantizer")
        return self._requantizer.read(self._reader, tensor, skip, nbytes, address)

    def _host_memory(self, nbytes: int) -> int:
        self._buffers.append(HostBuffer(nbytes + READ_PAST_END))
        return self._buffers[-1].address

    def _pin(self, address: int, nbytes: int, until: ExitStack | None = None) -> None:
        if self._link is None or not self._pinning or not nbytes:
            return
        if self._link.pin(address, nbytes):
            (until or self._cleanup).callback(self._link.unpin, address)
        else:
            self._pinning = False
            log.warning("The system refused to pin more RAM, so copies to the GPU will be slower.")

    def _upload(
        self, link: Link, tensors: Sequence[Tensor], ram: int, advance: Callable[[int], None]
    ) -> None:
        room = BLOCK + min(PIECE, max(footprint([tensor]) for tensor in tensors))
        count = max(FEWEST_PIECES, min(PIECES_IN_FLIGHT, ram // room))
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
            advance(extent.nbytes)

        with ExitStack() as scope:
            self._pin(bounce.address, bounce.nbytes, scope)
            scope.callback(lambda: link.fence().wait())
            scope.callback(self._reader.cancel)
            for tensor, skip in _pieces(tensors):
                # Two buffers are left to the copies, so that one is done by the time it is needed.
                if len(free) <= 2:
                    copy_oldest()
                buffer, copied = free.popleft()
                if copied is not None:
                    copied.wait()
                offset, nbytes = tensor.offset + skip, min(PIECE, tensor.nbytes - skip)
                extent = Extent(tensor.shard, offset, nbytes, buffer + offset % BLOCK)
                target = self.on_device[tensor.name] + skip
                reading.append((self._read(tensor, skip, nbytes, extent.address), extent, target))
            while reading:
                copy_oldest()


def _can_land(placement: Placement, reader: RingReader, ring: int) -> bool:
    """A drive writes whole blocks, so a weight in VRAM is only as aligned as it is in the file."""
    ops = (placement.program.ops[op] for op in placement.ops_in(Tier.DISK))
    if any(tensor.offset % WEIGHT_ALIGNMENT for op in ops for tensor in matrices(op)):
        log.warning("This file's tensors are not 16-byte aligned, so they reach VRAM through RAM.")
        return False
    return reader.attach_device(ring, placement.link_ring)


def _pieces(tensors: Iterable[Tensor]) -> Iterator[tuple[Tensor, int]]:
    return ((tensor, skip) for tensor in tensors for skip in range(0, tensor.nbytes, PIECE))
