"""What the runtime asks of a device.

Addresses are plain integers. Work on a queue runs in order, at any time after it is submitted.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ntransformer.errors import DeviceError
from ntransformer.program.batch import Batch, Capacity, StepResult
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

    def copy(self, dst: int, src: int, nbytes: int) -> None: ...

    def copy_back(self, dst: int, src: int, nbytes: int) -> None:
        """From device to host."""


class Stretch(Protocol):
    """Consecutive ops, bound to the addresses of their weights."""

    def run(self) -> None:
        """Submits the ops for the batch that has begun. Ops with no rows do nothing."""


class Executor(Queue, Protocol):
    """Owns the scratch and the KV of one program. A step is begin, the stretches, then finish."""

    def bind(self, ops: Sequence[Op], addresses: Mapping[str, int]) -> Stretch:
        """`addresses` gives each of the ops' matrices and vectors by name."""

    def begin(self, batch: Batch, embeddings: NDArray[np.uint8]) -> None:
        """`embeddings` is [rows, row bytes]: each token's row of the table, as stored."""

    def finish(self) -> StepResult:
        """Draws the tokens and waits for the step. A non-finite logit is a `DeviceError`."""

    def move_cells(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copies KV from slot to slot in every layer, one (source, target) after the other."""

    def read_page(self, page: int) -> bytes:
        """The page's KV in every layer. The layout is this kind of device's own."""

    def write_page(self, page: int, data: bytes) -> None:
        """Takes what `read_page` gave, for the same program and KV type."""

    def read(self, value: Value) -> NDArray[np.float32]:
        """A copy of the value's rows for the batch that has begun, once its writer is done."""

    def write(self, value: Value, rows: NDArray[np.float32]) -> None:
        """Sets the value as if an op had written it."""

    def close(self) -> None: ...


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

    def allocate_mapped(self, nbytes: int) -> int:
        """Host memory that the device's kernels reach at the same address, held until `close`."""

    def executor(
        self, program: Program, capacity: Capacity, progress: Progress = silent
    ) -> Executor:
        """Reserves exactly what the device's `workspace_bytes` says, KV included."""

    def close(self) -> None: ...
