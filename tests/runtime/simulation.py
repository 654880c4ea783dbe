"""A device, a link and a disk that do their work in any order the interfaces allow.

Work runs only when a seeded coin says so or somebody waits for it. A fill poisons its target when
it starts, and a fence poisons the streamed bytes that were read before it, so a missing wait makes
some op see bytes that are not its own. What crosses the mailbox is the number of its value.
"""

import ctypes
import random
import threading
import time
from collections import deque
from concurrent.futures import CancelledError
from functools import partial

import numpy as np

from ntransformer.devices.pages import PageTable
from ntransformer.planning.packing import BLOCK
from ntransformer.planning.placement import Tier
from ntransformer.program.batch import StepResult
from ntransformer.program.frames import FrameLayout
from ntransformer.program.mailbox import ANSWERED, EXPECTED, GIVEN_UP, INPUTS, POSTED, RESULTS
from ntransformer.program.memory import align
from ntransformer.program.ops import AwaitHost, Receive, Send, matrices, vectors
from ntransformer.storage.memory import HostBuffer

POISON = 0xEE


def poison(address, nbytes):
    ctypes.memset(address, POISON, nbytes)


word = ctypes.c_uint32.from_address


class World:
    def __init__(self, placement, seed):
        program = placement.program
        tensors = [t for op in program.every_op for t in (*matrices(op), *vectors(op))]
        size = max(t.offset + t.nbytes for t in (*tensors, *program.tables))
        self.file = np.random.default_rng(0).bytes(size)
        self.tiers = {
            t: tier for op, tier in placement.tiers.items() for t in matrices(program.ops[op])
        }
        self.device_tier = placement.device_tier
        self.lock = threading.RLock()
        self.random = random.Random(seed)
        self.eagerness = (0.0, 0.4, 0.8)[seed % 3]
        self.queues = []
        self.ran = []
        """Every op, in the order in which it was computed."""
        self.faults = []
        self.staged = set()
        """Host addresses of weights that are only passing through."""

    def stored(self, tensor):
        return self.file[tensor.offset : tensor.offset + tensor.nbytes]

    def advance(self):
        ready = [queue for queue in self.queues if queue.is_ready()]
        if ready:
            self.random.choices(ready, [queue.speed for queue in ready])[0].run_next()
        return bool(ready)

    def settle(self):
        with self.lock:
            while self.advance():
                pass


class Fence:
    def __init__(self, queue):
        self._queue, self._position = queue, queue.done + len(queue.work)

    def is_reached(self):
        return self._queue.done >= self._position

    def wait(self):
        with self._queue.world.lock:
            while not self.is_reached():
                assert self._queue.world.advance(), "the queues wait for each other"


class Queue:
    def __init__(self, world):
        self.world, self.work, self.done = world, deque(), 0
        self.speed = world.random.choice((1, 30, 1000))
        self._consumed = []

    def submit(self, work):
        world = self.world
        with world.lock:
            self.work.append(work)
            if self not in world.queues:
                world.queues.append(self)
            while world.random.random() < world.eagerness and world.advance():
                pass

    def is_ready(self):
        return not isinstance(self.work[0], Fence) or self.work[0].is_reached()

    def run_next(self):
        work = self.work.popleft()
        self.done += 1
        if not self.work:
            self.world.queues.remove(self)
        if not isinstance(work, Fence):
            work()

    def fence(self):
        with self.world.lock:
            while self._consumed:
                self.submit(partial(poison, *self._consumed.pop()))
            return Fence(self)

    def wait_for(self, fence):
        self.submit(fence)


class Link(Queue):
    def __init__(self, world, most_pins):
        super().__init__(world)
        self.pinned, self._most_pins = {}, most_pins
        self.copies = self.unpinned_copies = 0

    def pin(self, address, nbytes):
        if len(self.pinned) >= self._most_pins:
            return False
        assert all(address + nbytes <= a or a + n <= address for a, n in self.pinned.items())
        self.pinned[address] = nbytes
        return True

    def unpin(self, address):
        assert not self.work, "memory is unpinned under a copy"
        del self.pinned[address]

    def copy(self, dst, src, nbytes):
        with self.world.lock:
            self.copies += 1
            self.unpinned_copies += not any(
                a <= src <= a + n - nbytes for a, n in self.pinned.items()
            )
            self.submit(partial(poison, dst, nbytes))
            self.submit(partial(ctypes.memmove, dst, src, nbytes))
            if src in self.world.staged:
                self._consumed.append((src, nbytes))

    def copy_back(self, dst, src, nbytes):
        with self.world.lock:
            self.submit(partial(poison, dst, nbytes))
            self.submit(partial(ctypes.memmove, dst, src, nbytes))


class Subgraph:
    def __init__(self, run):
        self.run = run

    def close(self):
        self.run = None


class Executor(Queue):
    def __init__(self, world, program, capacity, beside_gpu):
        super().__init__(world)
        self._program, self.capacity, self._beside_gpu = program, capacity, beside_gpu
        self.pages = PageTable(FrameLayout.of(program, capacity.kv_type), capacity, 1 << 60)
        self.computed = 0
        self.closed = self._given_up = False
        self.before_op = lambda: None

    def bind(self, ops, addresses):
        return Subgraph(partial(self._launch, ops, dict(addresses)))

    def begin(self, batch, embeddings):
        self._rows = batch.rows
        if not self._beside_gpu:
            tokens = [token for span in batch.spans for token in span.tokens]
            rows = [
                np.frombuffer(self.world.stored(table), np.uint8).reshape(table.rows, -1)[tokens]
                for table in self._program.tables
            ]
            np.testing.assert_array_equal(embeddings, np.hstack(rows))

    def finish(self):
        Fence(self).wait()
        return StepResult([])

    def close(self):
        self.closed = True

    def _launch(self, ops, addresses):
        world = self.world
        for op in ops:
            self.before_op()
            self.submit(partial(self._work_for(op), op, addresses))
            for tensor in matrices(op):
                if (
                    not self._beside_gpu
                    and world.tiers.get(tensor, world.device_tier) != world.device_tier
                ):
                    self._consumed.append((addresses[tensor.name], tensor.nbytes))

    def server(self, jobs, addresses):
        """Its thread is a real one, so the simulated GPU truly waits for it."""
        posted, answered, expected = (word(addresses[n]) for n in (POSTED, ANSWERED, EXPECTED))

        def serve(stand_in):
            served = 0
            while served < expected.value:
                if not (job := posted.value):
                    time.sleep(1e-5)
                    continue
                posted.value = 0
                for op in jobs[job]:
                    self.before_op()
                    self._work_for(op)(op, addresses)
                answered.value, served = job, served + 1
            return 0.0

        return serve

    def _work_for(self, op):
        if isinstance(op, AwaitHost):
            return self._await_host
        return self._mail if isinstance(op, Send | Receive) else self._compute

    def _await_host(self, op, addresses):
        word(addresses[POSTED]).value = op.job
        while (answer := word(addresses[ANSWERED]).value) not in (op.job, GIVEN_UP):
            time.sleep(1e-5)
        self._given_up = answer == GIVEN_UP

    def _mail(self, op, addresses):
        sends = isinstance(op, Send)
        value, address = (
            op.src if sends else op.dst,
            addresses[(INPUTS, RESULTS)[sends == self._beside_gpu]],
        )
        rows = np.full((self._rows, value.width), value.id, np.float32).tobytes()
        if sends:
            ctypes.memmove(address, rows, len(rows))
            return
        if ctypes.string_at(address, len(rows)) != rows and not self._given_up:
            self.world.faults.append(f"the mailbox lacks {value}")
        poison(address, len(rows))

    def _compute(self, op, addresses):
        self.computed += 1
        self.world.ran.append(op)
        for tensor in (*matrices(op), *vectors(op)):
            if ctypes.string_at(addresses[tensor.name], tensor.nbytes) != self.world.stored(tensor):
                self.world.faults.append(tensor.name)


class Device:
    name = "Simulated device"

    def __init__(self, world, *, linked, beside_gpu=False, most_pins=1000):
        self._world, self._beside_gpu = world, beside_gpu
        self.link = Link(world, most_pins) if linked else None
        self.buffers = []
        self.closed = False

    def allocate(self, nbytes):
        self.buffers.append(HostBuffer(nbytes))
        return self.buffers[-1].address

    allocate_mapped = allocate

    def free(self, address):
        self.buffers = [buffer for buffer in self.buffers if buffer.address != address]

    def executor(self, program, capacity, progress=None):
        self.made = Executor(self._world, program, capacity, self._beside_gpu)
        return self.made

    def close(self):
        if self._world.queues:
            self._world.faults.append("memory was freed under queued work")
        self.buffers.clear()
        self.closed = True


class Reading:
    """Each extent has a queue of its own, so they complete in any order."""

    def __init__(self, reader, extents):
        self._world, self._error, self._queues = reader.world, reader.error, []
        for extent in extents:
            assert extent.address % BLOCK == extent.offset % BLOCK
            lead = extent.offset % BLOCK
            data = reader.world.file[extent.offset : extent.offset + extent.nbytes]
            self._queues.append(queue := Queue(reader.world))
            queue.submit(partial(poison, extent.address - lead, align(lead + len(data), BLOCK)))
            if self._error is None:
                queue.submit(partial(ctypes.memmove, extent.address, data, len(data)))

    def wait(self):
        with self._world.lock:
            for queue in self._queues:
                Fence(queue).wait()
            if self._error is not None:
                raise self._error

    def cancel(self):
        for queue in self._queues:
            if queue.work:
                queue.work.clear()
                self._world.queues.remove(queue)
                self._error = CancelledError()


class Reader:
    def __init__(self, world):
        self.world, self._readings = world, []
        self._passing = {t.offset for t, tier in world.tiers.items() if tier != Tier.RAM}
        self.error = None
        """What reads that start from now on end in."""
        self.reads = 0
        self.closed = False

    def read(self, extents):
        with self.world.lock:
            self.reads += 1
            for extent in extents:
                self.world.staged.discard(extent.address)
                if extent.offset in self._passing:
                    self.world.staged.add(extent.address)
            self._readings.append(Reading(self, extents))
            return self._readings[-1]

    def read_small(self, shard, offsets, nbytes):
        return b"".join(bytes(self.world.file[at : at + nbytes]) for at in offsets)

    def cancel(self):
        with self.world.lock:
            while self._readings:
                self._readings.pop().cancel()

    def close(self):
        self.closed = True


class RingReader(Reader):
    """Takes the ring on the device if it `lands`."""

    def __init__(self, world, lands):
        super().__init__(world)
        self._lands = lands
        self.ring = range(0)
        self.ring_reads = 0

    def attach_device(self, address, nbytes):
        if self._lands:
            self.attach_host(address, nbytes)
        return self._lands

    def attach_host(self, address, nbytes):
        assert not self.ring and address % BLOCK == 0
        self.ring = range(address, address + nbytes)

    def detach(self):
        self.ring = range(0)

    def read(self, extents):
        self.ring_reads += any(extent.address in self.ring for extent in extents)
        return super().read(extents)
