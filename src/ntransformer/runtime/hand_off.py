"""The host's side of the mailbox: the CPU computes from weights in RAM, and only activations cross.

For a whole pass the CPU runs whatever the GPU posts, with no Python unless an expert must be read
from the disk. It does so on a thread of its own, since the driver may block the one that submits
until the GPU has been served.
"""

import ctypes
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.base import Device, Executor, HostDevice
from ntransformer.planning.cost import offloadable
from ntransformer.planning.packing import BLOCK
from ntransformer.planning.placement import Placement
from ntransformer.planning.schedule import through_mailbox
from ntransformer.program.batch import Batch, Capacity, Span
from ntransformer.program.mailbox import (
    ANSWERED,
    EXPECTED,
    FETCHED,
    FORESEEN,
    GIVEN_UP,
    POSTED,
    Mailbox,
    job_number,
)
from ntransformer.program.ops import Program, pointer_table
from ntransformer.runtime.weights import Weights
from ntransformer.storage.memory import THREAD_PREFIX, view

PATIENCE_SECONDS = 0.05
"""If the CPU has had no job for so long, the wait goes on as one for the GPU. That tells if the GPU
has failed, but Ctrl-C cannot end it."""

_Errand = Callable[[], float]


class HandOff:
    def __init__(
        self,
        placement: Placement,
        weights: Weights,
        gpu: Device,
        executor: Executor,
        cpu: HostDevice,
    ) -> None:
        program, rows = placement.program, placement.mailbox_rows
        groups = (g.ops for g in offloadable(placement))
        ffns = [through_mailbox(program.ops[ops.start : ops.stop]) for ops in groups]
        experts = program.experts if placement.caches_experts else []
        width, used = program.table.columns, experts[0].used if experts else 1
        layout = Mailbox.of(rows, width, used)
        self.addresses = layout.addresses(gpu.allocate_mapped(layout.nbytes))
        self._gpu, box = executor, view(self.addresses[POSTED], layout.nbytes)
        self._inputs = np.ndarray((rows, width), np.float32, box, layout.inputs)
        self._choices = np.ndarray((rows, 2 * used), np.float32, box, layout.choices)[:, :used]
        words = (self.addresses[name] for name in (POSTED, ANSWERED, EXPECTED))
        self._posted, self._answered, self._expected = map(ctypes.c_uint32.from_address, words)
        words = (self.addresses[name] for name in (FETCHED, FORESEEN))
        self._fetched, self._foreseen = map(ctypes.c_uint32.from_address, words)
        self._likely = np.ndarray(
            used, np.int32, box, self.addresses[FORESEEN] + 4 - self.addresses[POSTED]
        )
        self._fetched.value = self._fetched_before = self.fetched_bytes = 0

        # Experts use the mailbox in place of their values, so those need room only once.
        alike = (
            replace(op, src=experts[0].src, choices=experts[0].choices, dst=experts[0].dst)
            for op in experts
        )
        ops = (*(op for ffn in ffns for op in ffn), *alike)
        capacity = Capacity(rows, outputs=1, sequences=1, context=rows, pages=0)
        last = next(op.dst for op in reversed(ops) if op.dst.width)
        self.cpu = cpu.executor(Program(ops, (), (), last), capacity)
        addresses = weights.on_host | self.addresses
        if store := weights.experts:
            addresses |= {pointer_table(op.layer): store.ram_table(op.layer) for op in experts}
        jobs = {job_number(ffn[-2].dst): ffn for ffn in ffns}
        jobs |= {job_number(op.choices): (op,) for op in experts}
        self._serve = self.cpu.server(jobs, addresses)
        self._layers = {job_number(op.choices): op.layer for op in experts}

        self.busy_seconds = 0.0
        """That the CPU spent on the jobs of the last pass that it served."""
        self._errands: SimpleQueue[_Errand | None] = SimpleQueue()
        self._done: SimpleQueue[tuple[_Errand, float | BaseException]] = SimpleQueue()
        self._serving = self._is_supplying = False
        arguments = (self._errands, self._done, self._answered)
        self._thread = threading.Thread(None, _work, THREAD_PREFIX + "cpu", arguments, daemon=True)
        self._thread.start()

    def begin(self, rows: int, supply: Callable[[int], None] | None) -> None:
        """While the GPU is idle. `supply` runs the job of a layer that has chosen an expert on the
        disk. It is called on the CPU's thread, until `finish` or `halt` returns."""
        self.cpu.begin(Batch((Span((0,) * rows, 0, ()),)), np.empty((rows, 0), np.uint8))
        self.inputs, self.choices = self._inputs[:rows], self._choices[:rows]
        """Of the last job posted. A choice that is not the CPU's is negative."""
        self._posted.value = self._answered.value = self._foreseen.value = 0
        self._expected.value, self._serving, self._is_supplying = GIVEN_UP, True, False
        self._errands.put(partial(self._serve, partial(self._stand_in, supply)))

    def expect(self, jobs: int) -> None:
        """All of the pass has been submitted, and it posts that many."""
        self._expected.value = jobs

    def finish(self) -> None:
        """Sleeps until they are done, since the cores are better spent on them than on polling."""
        while self._serving:
            answered = self._answered.value
            try:
                outcome = self._done.get(timeout=PATIENCE_SECONDS)[1]
            except Empty:
                if not self._is_supplying and answered == self._answered.value:
                    self._gpu.fence().wait()
                continue
            if isinstance(outcome, BaseException):
                raise outcome
            self.busy_seconds, self._serving = outcome, False

    def count_fetched(self) -> int:
        """Once the GPU is idle: the bytes that the pass's deals have copied."""
        before, self._fetched_before = self._fetched_before, self._fetched.value
        nbytes = (self._fetched_before - before) % (1 << 32) * BLOCK
        self.fetched_bytes += nbytes
        return nbytes

    def foreseen(self, layer: int) -> NDArray[np.int32] | None:
        """The first row's likely experts that the GPU lacks, if it has named that layer's."""
        if self._layers.get(self._foreseen.value) != layer:
            return None
        likely: NDArray[np.int32] = self._likely[self._likely >= 0]
        return likely

    def halt(self) -> None:
        """Leaves the CPU idle and the GPU waiting for nothing. If interrupted, call it again."""
        if self._serving:

            def nothing() -> float:
                return 0.0

            self._expected.value = 0
            self._errands.put(nothing)
            while self._done.get()[0] is not nothing:
                pass
            self._answered.value, self._serving = GIVEN_UP, False

    def close(self) -> None:
        self.halt()
        self._errands.put(None)
        self._thread.join()
        self.cpu.close()

    def _stand_in(self, supply: Callable[[int], None] | None, job: int) -> None:
        assert supply is not None
        self._is_supplying = True
        supply(self._layers[job])
        self._answered.value, self._is_supplying = job, False


def _work(
    errands: SimpleQueue[_Errand | None],
    done: SimpleQueue[tuple[_Errand, float | BaseException]],
    answered: ctypes.c_uint32,
) -> None:
    while errand := errands.get():
        try:
            done.put((errand, errand()))
        except BaseException as error:
            answered.value = GIVEN_UP
            done.put((errand, error))
