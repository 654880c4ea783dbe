"""The host's side of the mailbox: the CPU computes from weights in RAM, and only activations cross.

The GPU's writes are known by the flags. The CPU's need none: the ops that read them are submitted
only once they are done, and the GPU has run those by the time it raises the flags again.
"""

import ctypes
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.base import Device, Executor
from ntransformer.planning.cost import offloadable
from ntransformer.planning.plan import Plan
from ntransformer.planning.schedule import through_mailbox
from ntransformer.program.batch import Batch, Capacity, Span
from ntransformer.program.mailbox import FLAGS, Mailbox
from ntransformer.program.ops import Program
from ntransformer.storage.memory import view

POLLS = 4000
"""About two milliseconds. Sleeping on a fence would cost more than a layer's attention takes, but
a GPU that takes longer than this is waiting for the link, and the core is better given up."""

# A foreign call lets go of the GIL, which the threads that fill the rings need meanwhile.
_differ = ctypes.CDLL(None).memcmp
_differ.argtypes = (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t)


class HandOff:
    def __init__(self, plan: Plan, gpu: Device, executor: Executor, cpu: Device) -> None:
        program, rows = plan.placement.program, plan.mailbox_rows
        groups = offloadable(plan.placement) if plan.offloaded_rows else []
        ffns = [op for g in groups for op in through_mailbox([program.ops[i] for i in g.ops])]
        experts = program.experts if plan.cpu_takes_experts else []
        width, self._used = program.table.columns, experts[0].used if experts else 1
        layout = Mailbox.of(rows, width, self._used)
        self.addresses = layout.addresses(gpu.allocate_mapped(layout.nbytes))
        self._gpu, self._box = executor, view(self.addresses[FLAGS], layout.nbytes)
        self._choices = self._floats(layout.choices, rows, 2 * self._used)
        self._inputs = self._floats(layout.inputs, rows, width)

        # Experts use the mailbox in place of their values, so those need room only once.
        alike = (
            replace(op, src=experts[0].src, choices=experts[0].choices, dst=experts[0].dst)
            for op in experts
        )
        ops = (*ffns, *alike)
        capacity = Capacity(rows, outputs=1, sequences=1, context=rows, pages=0)
        last = next(op.dst for op in reversed(ops) if op.dst.width)
        self.cpu = cpu.executor(Program(ops, (), (), last), capacity)

    def begin(self, rows: int) -> None:
        """Before the GPU is given the step."""
        self.cpu.begin(Batch((Span((0,) * rows, 0, ()),)), np.empty((rows, 0), np.uint8))
        self.chosen, self.inputs = self._choices[:rows, : self._used], self._inputs[:rows]
        self._flags, self._lowered = self._box[: 4 * rows], bytes(4 * rows)
        self._raised = np.ones(rows, np.uint32).tobytes()
        self._flags[:] = self._lowered

    def wait_for_gpu(self) -> None:
        """Returns once the mailbox has what the last Send or Route that was submitted posts."""
        if self._flags != self._raised:
            self._poll()
        self._flags[:] = self._lowered

    def wait_for_cpu(self) -> None:
        self.cpu.fence().wait()

    def close(self) -> None:
        self.cpu.close()

    def _poll(self) -> None:
        flags, raised, nbytes = self.addresses[FLAGS], self._raised, len(self._raised)
        for _ in range(POLLS):
            if not _differ(flags, raised, nbytes):
                return
        self._gpu.fence().wait()

    def _floats(self, offset: int, rows: int, width: int) -> NDArray[np.float32]:
        return np.frombuffer(self._box, np.float32, rows * width, offset).reshape(rows, width)
