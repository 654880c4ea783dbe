"""Reserves each tier's memory and fills it from the file."""

import logging
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.base import WEIGHT_ALIGNMENT, Device, Link
from ntransformer.formats.tensor import Tensor
from ntransformer.planning.packing import BLOCK, footprint, pack
from ntransformer.planning.placement import Placement, Tier
from ntransformer.planning.schedule import Slot
from ntransformer.program.batch import Span
from ntransformer.program.ngrams import NgramTable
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
        top, order = placement.top, dict(placement.growth.order)
        in_ram = [matrices(program.ops[op]) for op in placement.ops_in(Tier.RAM)]
        in_vram = self._matrices(op for op in placement.ops_in(Tier.VRAM) if op not in order)
        host = self._matrices(op for op in placement.ops_in(Tier.RAM) if op not in order)
        host += placement.tables_in_ram
        # What steps down comes last and in its order, so that it leaves one run of memory.
        resident = (*program.vectors, *placement.draft_matrices, *self._matrices(order))
        if self._link is None:
            host += resident
        else:
            in_vram += resident
            # The CPU needs the norms of what it may compute: a few kilobytes a layer.
            in_reach = set(top.ops_in(Tier.RAM))
            ffns = (g.ops for g in program.groups if g.kind == "ffn" and in_reach & set(g.ops))
            host += [t for ops in ffns for op in ops for t in vectors(program.ops[op])]
            host += [t for op in program.experts if top.caches_experts for t in vectors(op)]
        host, in_vram = list(dict.fromkeys(host)), list(dict.fromkeys(in_vram))

        total = sum(tensor.nbytes for tensor in (*in_vram, *host))
        total += sum((pool.vram + pool.ram) * pool.expert_bytes for pool in placement.experts)
        ram = placement.budget.ram
        # It pins more as weights step down, and that must outlast whatever is made after it.
        held = cleanup.enter_context(ExitStack())
        self._loader = loader = Loader(self._link, reader, held, progress, total, ram, requantizer)
        self._copied = set[int]()
        """The ops that have stepped down to RAM at some time."""
        self.link_ring = 0
        self.landing: frozenset[int] = frozenset()
        """The ops whose matrices go from the disk straight into the ring in VRAM."""
        direct = reader if top.disk_ring and isinstance(reader, RingReader) else None
        giving = footprint(self._matrices(order))
        if self._link is None:
            self.disk_ring = device.allocate(placement.disk_ring) if placement.disk_ring else 0
            start = device.allocate(footprint(host))
            self.on_host = self.on_device = pack(host, start, on_host=True)
            self._giving = start + footprint(host) - giving
            self.disk_ring = self.disk_ring or self._giving
        else:
            # One allocation, because the driver rounds each up to 2 MiB.
            slack = BLOCK if direct else 0
            start = device.allocate(placement.link_ring + footprint(in_vram) + slack)
            start += -start % BLOCK if direct else 0
            self.on_device = pack(in_vram, start + placement.link_ring, on_host=False)
            self._giving = start + placement.link_ring + footprint(in_vram) - giving
            self.link_ring = start if placement.link_ring else self._giving
            loader.upload(self._link, in_vram, self.on_device)
            if direct and _can_land(top, direct, self.link_ring):
                self.landing = frozenset(top.ops_in(Tier.DISK))
            staging = 0 if self.landing else top.disk_ring
            self.disk_ring = loader.host_memory(staging)
            loader.pin(self.disk_ring, staging)
            # The pages of what may step down are not touched until it does.
            every = host + self._matrices(op for op in order if order[op] == Tier.RAM)
            self.on_host = pack(every, loader.host_memory(footprint(every)), on_host=True)
        if direct:
            cleanup.callback(direct.detach)
            if not self.landing:
                direct.attach_host(self.disk_ring, top.disk_ring)

        self.experts = Store(placement, device, loader) if placement.experts else None
        if self.experts is not None:
            self.on_device = self.on_device | self.experts.pointer_tables

        # Pinning op by op overlaps the reads, and pins what it can if the system has a limit.
        last_of = {tensors[-1]: tensors for tensors in in_ram}
        for tensor in loader.fill(host, self.on_host):
            if tensors := last_of.get(tensor):
                self._pin(tensors)

    def regions(self, placement: Placement) -> list[range]:
        """The frames that fit where weights have stepped down, at the placement's level."""
        growth, size = placement.growth, placement.work.frames.nbytes
        gone = self._matrices(op for op, _ in growth.order[: growth.levels[placement.level].ops])
        ring = placement.device_ring - placement.at(0).device_ring
        frames = [range(self._giving + ring, self._giving + footprint(gone) - size + 1, size)]
        return frames + (self.experts.regions(placement.experts, size) if self.experts else [])

    def pin_for(self, placement: Placement) -> None:
        """The RAM that weights have stepped down to, at the placement's level."""
        growth = placement.growth
        if self._link is None or not placement.level:
            return
        for op, tier in growth.order[: growth.levels[placement.level].ops]:
            if tier == Tier.RAM:
                self._pin(matrices(self._ops[op]))
        # Level by level, so that an attempt that was cut short has asked for the same pieces.
        for level in growth.levels[1 : placement.level + 1]:
            if self.experts is not None:
                self.experts.pin_for(level.experts)

    def move(self, old: Placement, new: Placement) -> None:
        """From one level to another, while nothing streams. It may be done again if it fails."""
        order = old.growth.order
        before, after = (old.growth.levels[each.level].ops for each in (old, new))
        self.pin_for(new)
        if (link := self._link) is not None:
            for op in (op for op, tier in order[before:after] if tier == Tier.RAM):
                self._copy_to_ram(op, link)
            for t in self._matrices(op for op, tier in order[after:before] if tier == Tier.RAM):
                link.copy(self.on_device[t.name], self.on_host[t.name], t.nbytes)
            link.fence().wait()
        from_file = (op for op, tier in order[after:before] if tier == Tier.DISK)
        self._read(self._matrices(from_file), self.on_device)

    def promote(self, ops: Iterable[int], device: Device) -> None:
        """Reads those ops' matrices into more of the device's memory, while nothing streams."""
        if tensors := self._matrices(ops):
            start = device.allocate(footprint(tensors))
            addresses = pack(tensors, start, on_host=self._link is None)
            self._read(tensors, addresses)
            self.on_device = self.on_device | addresses

    def in_slot(self, slot: Slot) -> dict[str, int]:
        """Where a streamed op finds its matrices, in the ring that the device computes from."""
        tensors = matrices(self._ops[slot.op])
        if self._link is None:
            return pack(tensors, self.disk_ring + slot.offset, on_host=True)
        return pack(tensors, self.link_ring + slot.offset, on_host=slot.op in self.landing)

    def embeddings(self, spans: Sequence[Span], drafting: bool) -> NDArray[np.uint8]:
        """A token's rows of all the tables, side by side."""
        tokens, rows = [token for span in spans for token in span.tokens], []
        for table in self._tables:
            if not isinstance(table, NgramTable):
                rows.append(self._rows(table, tokens))
            elif drafting:  # A draft head has no use for them, and they may be on the disk.
                rows.append(np.zeros((len(tokens), table.row_bytes), np.uint8))
            else:
                wanted = table.rows_for(spans).ravel().tolist()
                rows.append(table.joined(self._rows(table.stored, wanted)))
        return np.hstack(rows) if len(rows) > 1 else rows[0]

    def _matrices(self, ops: Iterable[int]) -> list[Tensor]:
        return list(dict.fromkeys(tensor for op in ops for tensor in matrices(self._ops[op])))

    def _pin(self, tensors: Sequence[Tensor]) -> None:
        self._loader.pin(self.on_host[tensors[0].name] // BLOCK * BLOCK, footprint(tensors))

    def _copy_to_ram(self, op: int, link: Link) -> None:
        if op not in self._copied:
            for tensor in matrices(self._ops[op]):
                link.copy_back(
                    self.on_host[tensor.name], self.on_device[tensor.name], tensor.nbytes
                )
            link.fence().wait()
            self._copied.add(op)

    def _read(self, tensors: Sequence[Tensor], addresses: Mapping[str, int]) -> None:
        if not tensors:
            return
        with ExitStack() as cleanup:
            # RAM is full by now, so they pass through the fewest pieces of it.
            loader = Loader(self._link, self._reader, cleanup, silent, 0, ram=0, requantizer=None)
            if self._link is None:
                deque(loader.fill(tensors, addresses), 0)
            else:
                loader.upload(self._link, tensors, addresses)

    def _rows(self, table: Tensor, tokens: Sequence[int]) -> NDArray[np.uint8]:
        """From RAM if the table is there, and else from the file."""
        size, address = table.row_bytes, self.on_host.get(table.name)
        if address is None:
            offsets = [table.offset + token * size for token in tokens]
            rows = self._reader.read_small(table.shard, offsets, size)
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
