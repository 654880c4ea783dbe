"""Reserves each tier's memory and fills it from the file."""

import logging
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.base import WEIGHT_ALIGNMENT, Device
from ntransformer.formats.tensor import Tensor
from ntransformer.planning.packing import BLOCK, footprint, pack
from ntransformer.planning.placement import Placement, Tier
from ntransformer.planning.schedule import Slot
from ntransformer.program.ops import matrices, vectors
from ntransformer.progress import Progress, silent
from ntransformer.runtime.experts.store import Store
from ntransformer.runtime.loader import Loader, Requantizer
from ntransformer.storage.memory import view
from ntransformer.storage.reader import Extent, Reader, RingReader

log = logging.getLogger(__name__)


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
        requantizer: Requantizer | None,
    ) -> None:
        self._link, self._reader = device.link, reader
        program = placement.program
        self._tables, self._ops = program.tables, program.ops
        self._views: dict[str, NDArray[np.uint8]] = {}
        in_ram = [matrices(program.ops[op]) for op in placement.ops_in(Tier.RAM)]
        in_vram = [t for op in placement.ops_in(Tier.VRAM) for t in matrices(program.ops[op])]
        host = [tensor for tensors in in_ram for tensor in tensors]
        host += placement.tables_in_ram
        if self._link is None:
            host += (*program.vectors, *placement.draft_matrices)
        else:
            in_vram += (*program.vectors, *placement.draft_matrices)
            # The CPU needs the norms of what it may compute: a few kilobytes a layer.
            host += [t for op in placement.ops_in(Tier.RAM) for t in vectors(program.ops[op])]
            host += [t for op in program.experts if placement.caches_experts for t in vectors(op)]
        host, in_vram = list(dict.fromkeys(host)), list(dict.fromkeys(in_vram))

        total = sum(tensor.nbytes for tensor in (*in_vram, *host))
        total += sum((pool.vram + pool.ram) * pool.expert_bytes for pool in placement.experts)
        ram = placement.budget.ram
        loader = Loader(self._link, reader, cleanup, progress, total, ram, requantizer)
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
            loader.upload(self._link, in_vram, self.on_device)
            if direct and _can_land(placement, direct, self.link_ring):
                self.landing = frozenset(placement.ops_in(Tier.DISK))
            staging = 0 if self.landing else placement.disk_ring
            self.disk_ring = loader.host_memory(staging)
            loader.pin(self.disk_ring, staging)
            self.on_host = pack(host, loader.host_memory(footprint(host)), on_host=True)
        if direct:
            cleanup.callback(direct.detach)
            if not self.landing:
                direct.attach_host(self.disk_ring, placement.disk_ring)

        self.experts = Store(placement.experts, device, loader) if placement.experts else None
        if self.experts is not None:
            self.on_device = self.on_device | self.experts.pointer_tables

        # Pinning op by op overlaps the reads, and pins what it can if the system has a limit.
        last_of = {tensors[-1]: tensors for tensors in in_ram}
        for tensor in loader.fill(host, self.on_host):
            if tensors := last_of.get(tensor):
                loader.pin(self.on_host[tensors[0].name] // BLOCK * BLOCK, footprint(tensors))

    def promote(self, ops: Iterable[int], device: Device) -> None:
        """Reads those ops' matrices onto the device, while nothing streams."""
        tensors = list(dict.fromkeys(t for op in ops for t in matrices(self._ops[op])))
        if not tensors:
            return
        on_host = self._link is None
        addresses = pack(tensors, device.allocate(footprint(tensors)), on_host=on_host)
        with ExitStack() as cleanup:
            # RAM is full by now, so they pass through the fewest pieces of it.
            loader = Loader(self._link, self._reader, cleanup, silent, 0, ram=0, requantizer=None)
            if self._link is None:
                deque(loader.fill(tensors, addresses), 0)
            else:
                loader.upload(self._link, tensors, addresses)
        self.on_device = self.on_device | addresses

    def in_slot(self, slot: Slot) -> dict[str, int]:
        """Where a streamed op finds its matrices, in the ring that the device computes from."""
        tensors = matrices(self._ops[slot.op])
        if self._link is None:
            return pack(tensors, self.disk_ring + slot.offset, on_host=True)
        return pack(tensors, self.link_ring + slot.offset, on_host=slot.op in self.landing)

    def embeddings(self, tokens: Sequence[int]) -> NDArray[np.uint8]:
        """A token's rows of all the tables, side by side."""
        rows = [self._rows(table, tokens) for table in self._tables]
        return np.hstack(rows) if len(rows) > 1 else rows[0]

    def _rows(self, table: Tensor, tokens: Sequence[int]) -> NDArray[np.uint8]:
        """From RAM if the table is there, and else from the file."""
        size, address = table.row_bytes, self.on_host.get(table.name)
        if address is None:
            read = self._reader.read_small
            rows = b"".join(read(table.shard, table.offset + t * size, size) for t in tokens)
            return np.frombuffer(rows, np.uint8).reshape(-1, size)
        if table.name not in self._views:
            whole = np.frombuffer(view(address, table.nbytes), np.uint8)
            self._views[table.name] = whole.reshape(-1, size)
        return self._views[table.name].take(tokens, axis=0)


def _can_land(placement: Placement, reader: RingReader, ring: int) -> bool:
    """A drive writes whole blocks, so a weight in VRAM is only as aligned as it is in the file."""
    ops = (placement.program.ops[op] for op in placement.ops_in(Tier.DISK))
    if any(tensor.offset % WEIGHT_ALIGNMENT for op in ops for tensor in matrices(op)):
        log.warning("This file's tensors are not 16-byte aligned, so they reach VRAM through RAM.")
        return False
    return reader.attach_device(ring, placement.link_ring)
