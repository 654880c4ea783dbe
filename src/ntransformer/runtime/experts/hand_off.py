"""The host's side of the mailbox: the CPU runs the misses while the GPU runs the hits."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.base import Device, Executor
from ntransformer.program.batch import Batch, Capacity, Span
from ntransformer.program.mailbox import MAILBOX_ROWS, Mailbox
from ntransformer.program.ops import Program
from ntransformer.runtime.experts.store import Store
from ntransformer.runtime.experts.workers import InPlace, bind_layers, vectors_of
from ntransformer.storage.memory import view

SPINS = 20_000
"""About two milliseconds. Sleeping on a fence would cost more than a layer's attention takes."""


class HandOff:
    def __init__(
        self, store: Store, gpu: Device, executor: Executor, cpu: Device, on_host: Mapping[str, int]
    ) -> None:
        first = store.ops[0]
        layout = Mailbox.of(MAILBOX_ROWS, first.src.width, first.used)
        self.address = gpu.allocate_mapped(layout.nbytes)
        self.addresses = layout.addresses(self.address)
        self._box = view(self.address, layout.nbytes)
        self._choices = self._rows(layout.choices, 2 * first.used)
        self._inputs = self._rows(layout.inputs, first.src.width)
        self._gpu, self._used = executor, first.used

        capacity = Capacity(MAILBOX_ROWS, outputs=1, sequences=1, context=MAILBOX_ROWS, pages=0)
        self._cpu = cpu.executor(Program(tuple(store.ops), (), (), first.dst), capacity)
        addresses = vectors_of(store, on_host) | self.addresses
        rows = [store.cpu_directory.ctypes.data + store.row_offset(op.layer) for op in store.ops]
        self.all_in_ram = bind_layers(store, self._cpu, addresses, rows)
        """For each layer, whichever of the chosen experts are in RAM."""
        self.worker = InPlace(store, self._cpu, addresses)
        self.begin(MAILBOX_ROWS)

    def begin(self, rows: int) -> None:
        """Before the GPU is given the step."""
        self._cpu.begin(Batch((Span((0,) * rows, 0, ()),)), np.empty((rows, 0), np.uint8))
        self.chosen, self.inputs = self._choices[:rows, : self._used], self._inputs[:rows]
        self._flags, self._lowered = self._box[: 4 * rows], bytes(4 * rows)
        self._raised = np.ones(rows, np.uint32).tobytes()
        self._flags[:] = self._lowered

    def receive(self) -> None:
        """Returns once `chosen` and `inputs` are those of the Route submitted last."""
        flags, raised = self._flags, self._raised
        for _ in range(SPINS):
            if flags == raised:
                break
        else:
            self._gpu.fence().wait()
        flags[:] = self._lowered

    def close(self) -> None:
        self._cpu.close()

    def _rows(self, offset: int, width: int) -> NDArray[np.float32]:
        floats = np.frombuffer(self._box, np.float32, MAILBOX_ROWS * width, offset)
        return floats.reshape(MAILBOX_ROWS, width)
