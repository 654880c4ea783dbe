"""The little that our CUDA code needs of a GPU. `driver.py` provides it; the tests emulate it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ntransformer.devices.base import Link, Queue
from ntransformer.devices.structs import Structs
from ntransformer.progress import Progress, silent

KERNEL_FOLDER = Path(__file__).parent / "kernels"
INCLUDE_FOLDERS = (KERNEL_FOLDER, Path(__file__).parent.parent)

STRUCTS = Structs(sorted(KERNEL_FOLDER.glob("*.cu*")))
"""All files share one space of names, so a struct or constant that Python uses needs its own."""


@dataclass(frozen=True, slots=True)
class Kernel:
    """The function `name` in kernels/`name`.cu, compiled with these macros."""

    name: str
    defines: tuple[tuple[str, int | str], ...] = ()


@dataclass(frozen=True, slots=True)
class Launch:
    kernel: Kernel
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    arguments: bytes
    """The one struct that every kernel takes by value."""


@dataclass(frozen=True, slots=True)
class Traits:
    name: str
    multiprocessors: int
    shared_bytes: int
    """The most that one block may use."""
    dependent_launch: bool
    """Whether a kernel may start while the one before it drains (Hopper and later)."""

    def spreading(self, blocks: int) -> int:
        """Shared memory that keeps an SM from taking more than its share of so many blocks.

        A kernel that starts early would crowd onto the SMs that fall free first.
        """
        share = -(-blocks // self.multiprocessors)
        return self.shared_bytes // (share + 1) + 1024 if self.dependent_launch else 0


@dataclass(frozen=True, slots=True)
class Memory:
    free: int
    total: int
    context: int
    """What this process holds already, by having opened the card."""


class Graph(Protocol):
    def launch(self) -> None: ...

    def close(self) -> None: ...


class CopyQueue(Link, Protocol):
    def pause(self, seconds: float) -> None:
        """Holds back later work on this queue for at least that long."""


class SideQueue(Queue, Protocol):
    """Its kernels run beside the main queue's, and start ahead of them. Usable from any thread."""

    def launch(self, launches: Sequence[Launch]) -> None: ...

    def close(self) -> None:
        """Waits for them."""


class Gpu(Queue, Protocol):
    """The queue is the one that kernels run on."""

    @property
    def traits(self) -> Traits: ...

    @property
    def link(self) -> CopyQueue: ...

    @property
    def pci_address(self) -> str: ...

    def enter(self) -> None:
        """Makes it the calling thread's GPU, for another library's sake."""

    def memory(self) -> Memory: ...

    def allocate(self, nbytes: int) -> int:
        """Device memory with undefined contents, on a 256-byte boundary."""

    def allocate_mapped(self, nbytes: int) -> int:
        """Host memory that kernels read and write at the same address."""

    def free(self, address: int) -> None:
        """Memory of either kind."""

    def map_host(self, address: int, nbytes: int, *, mmio: bool) -> int:
        """Where kernels find these pages of the host's, which may be another device's registers."""

    def unmap_host(self, address: int) -> None: ...

    def side_queue(self) -> SideQueue: ...

    def zero(self, address: int, nbytes: int) -> None:
        """Queued, like a kernel."""

    def download(self, dst: int, src: int, nbytes: int) -> None:
        """Device to host, after all queued work. Returns when it is done."""

    def prepare(self, kernels: Iterable[Kernel], progress: Progress = silent) -> None:
        """Compiles ahead of use. A kernel that was not prepared is compiled when first launched."""

    def launch(self, launches: Sequence[Launch]) -> None: ...

    def record(self, launches: Sequence[Launch]) -> Graph: ...

    def synchronize(self) -> None:
        """Waits for the queue."""

    def close(self) -> None:
        """Frees all that is left."""
