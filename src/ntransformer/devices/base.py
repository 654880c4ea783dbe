"""What the runtime asks of a device.

Addresses are plain integers. Work on a queue runs in order, at any time after it is submitted.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.pages import PageTable
from ntransformer.errors import DeviceError
from ntransformer.program.batch import Batch, Capacity, Replay, StepResult
from ntransformer.program.ops import Op, Program, Value
from ntransformer.progress import Progress, silent

WEIGHT_ALIGNMENT = 16
"""Behind a link, every weight starts at a multiple of this. The CPU takes any address."""

READ_PAST_END = 256
"""Kernels may read, but not use, this many bytes beyond a weight, so they must be mapped."""


def non_finite_logits() -> DeviceError:
    return DeviceError(
        "The model gave a logit that is not finite, so its file is probably damaged. "
        "Download or convert it again."
    )


class Fence(Protocol):
    """A point in a queue."""

    def wait(self) -> None:
        """Blocks the calling thread until all work before the point has completed."""


class Queue(Protocol):
    def fence(self) -> Fence:
        """The point after all that has been submitted so far."""

    def wait_for(self, fence: Fence) -> None:
        """Holds back later work on this queue until the fence is reached."""


class Link(Queue, Protocol):
    """Copies from host to device while the device computes. Usable from any thread."""

    def pin(self, address: int, nbytes: int) -> bool:
        """Locks host memory so that copies from it run at full speed, or returns False."""

    def unpin(self, address: int) -> None: ...

    def reaches(self, address: int) -> bool:
        """Whether the device's kernels can read, in place, what was pinned from that address on."""

    def copy(self, dst: int, src: int, nbytes: int) -> None: ...

    def copy_back(self, dst: int, src: int, nbytes: int) -> None:
        """From device to host."""


class Subgraph(Protocol):
    """Consecutive ops, bound to the addresses of their weights."""

    def run(self) -> None:
        """Submits the ops for the batch that has begun. Ops with no rows do nothing."""

    def close(self) -> None:
        """Frees what the device has recorded for it, before the executor would."""


class Executor(Queue, Protocol):
    """Holds the scratch and the states of one program and its draft.

    A step is begin, the subgraphs, then finish.
    """

    @property
    def capacity(self) -> Capacity:
        """As asked for, but with fewer checkpoints if the system would not pin them all."""

    @property
    def pages(self) -> PageTable:
        """It may change between two steps."""

    @property
    def set_up_seconds(self) -> float:
        """A running count of what it has spent on preparing for shapes of batch new to it."""

    def bind(self, ops: Sequence[Op], addresses: Mapping[str, int]) -> Subgraph:
        """`addresses` gives each of the ops' matrices and vectors by name."""

    def begin(self, batch: Batch, embeddings: NDArray[np.uint8]) -> None:
        """`embeddings` is [rows, bytes]: a token's row of each of `Program.tables`, as stored."""

    def finish(self) -> StepResult:
        """Draws the tokens and waits for the step. A non-finite logit is a `DeviceError`."""

    def move_kv(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copies KV from slot to slot in every layer, one (source, target) after the other."""

    def read_page(self, page: int) -> bytes:
        """Its KV in every layer, with zeros where it has no frame. The layout is the device's."""

    def write_page(self, page: int, data: bytes) -> None:
        """Takes what `read_page` gave, into the frames that the page has on the device."""

    def copy_frame(self, target: int, source: int) -> None:
        """Between two addresses that the device's kernels reach."""

    def replay(self, paths: Sequence[Replay]) -> None:
        """Brings the states to where they would be, to the bit, had the paths run as chains."""

    def copy_state(self, target: int, source: int | None) -> None:
        """From one slot of recurrent states to another, live or a checkpoint. None is zeros."""

    def read_state(self, slot: int) -> bytes:
        """Of a checkpoint, as `RecurrentLayout` has it."""

    def write_state(self, slot: int, data: bytes) -> None: ...

    def read(self, value: Value, rows: range | None = None) -> NDArray[np.float32]:
        """A copy of the value's rows, or of some, once its writer is done.

        The logits, before any penalty, can be read until the next step begins.
        """

    def write(self, value: Value, rows: NDArray[np.float32]) -> None:
        """Sets the value as if an op had written it."""

    def close(self) -> None: ...


class HostExecutor(Executor, Protocol):
    def server(
        self, jobs: Mapping[int, Sequence[Op]], addresses: Mapping[str, int]
    ) -> Callable[[Callable[[int], None]], float]:
        """A call that runs each job that is posted to the mailbox, until no more are expected.

        It holds no GIL meanwhile, and gives the seconds that it spent on them. A job that wants an
        expert which its pointer table lacks is left to the argument, to be run and answered.
        """


class BorrowingExecutor(Executor, Protocol):
    def borrow_from(self, address: int) -> None:
        """Says where the scratch lies of a batch with more than `Capacity.own_rows`."""


class Device(Protocol):
    @property
    def name(self) -> str:
        """For people: the card or the processor."""

    @property
    def link(self) -> Link | None:
        """None if the device computes straight from host memory."""

    def allocate(self, nbytes: int) -> int:
        """Memory for weights that the device computes from, held until `close`.

        It starts on a 4,096-byte boundary on the CPU, and has `READ_PAST_END` bytes to spare.
        """

    def free(self, address: int) -> None:
        """What was allocated there, and that no queued work uses."""

    def allocate_mapped(self, nbytes: int) -> int:
        """Host memory that the device's kernels reach at the same address, held until `close`."""

    def executor(
        self, program: Program, capacity: Capacity, progress: Progress = silent
    ) -> Executor:
        """Reserves exactly what the device's `workspace_bytes` says, and the checkpoints."""

    def close(self) -> None: ...


class HostDevice(Device, Protocol):
    def executor(
        self, program: Program, capacity: Capacity, progress: Progress = silent
    ) -> HostExecutor: ...
