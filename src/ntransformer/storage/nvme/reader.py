"""Streams a model from a raw drive. What is read only once, at loading, comes from its files."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from ntransformer.storage.memory import HostBuffer
from ntransformer.storage.nvme.bar1 import Bar1
from ntransformer.storage.nvme.bus import PAGE, Pages
from ntransformer.storage.nvme.controller import Controller
from ntransformer.storage.nvme.pump import Pump, Run, Submitter
from ntransformer.storage.nvme.raw_copy import PIECE, RawCopy
from ntransformer.storage.reader import Extent, Reader, Reading

Driving = Callable[[Pages], Submitter]


@dataclass(frozen=True, slots=True)
class _InTurn:
    steps: Sequence[Callable[[], None]]

    def wait(self) -> None:
        for step in self.steps:
            step()


class RawReader:
    """Takes over the files, the controller and the window into VRAM.

    Unless `driving` says otherwise, the CPU submits the commands.
    """

    def __init__(
        self,
        files: Reader,
        controller: Controller,
        copy: RawCopy,
        driving: Driving | None = None,
        window: Bar1 | None = None,
    ) -> None:
        self._files, self._controller, self._copy, self._window = files, controller, copy, window
        self._driving = driving or partial(Pump, controller)
        self._ring = range(0)
        self._submitter: Submitter | None = None
        self._flush: list[Callable[[], None]] = []
        self._attached = ExitStack()
        self._scratch = HostBuffer(PIECE)
        self._fetcher = Pump(controller, controller.bus.map(self._scratch.address, PIECE))
        self._cleanup = ExitStack()
        for resource in (window, files, controller, self._fetcher, self._attached):
            if resource is not None:
                self._cleanup.callback(resource.close)

    def fetch(self, block: int, nbytes: int) -> bytes:
        """At most a `PIECE` of the drive, through the CPU."""
        self._fetcher.start([Run(block, 0, -(-nbytes // PAGE))]).wait()
        return self._scratch.array[:nbytes].tobytes()

    def attach_device(self, address: int, nbytes: int) -> bool:
        if self._window is None:
            return False
        self._attach(address, self._window.locate(address, nbytes))
        self._flush = [self._window.flush]
        return True

    def attach_host(self, address: int, nbytes: int) -> None:
        pages = self._controller.bus.map(address, nbytes)
        self._attached.callback(self._controller.bus.unmap, address)
        self._attach(address, pages)

    def detach(self) -> None:
        self._attached.close()
        self._ring, self._submitter = range(0), None

    def read(self, extents: Sequence[Extent], *, early: bool = False) -> Reading:
        runs = [self._run(extent) for extent in extents if extent.address in self._ring]
        others = [extent for extent in extents if extent.address not in self._ring]
        steps = [self._files.read(others, early=early).wait]
        if runs and self._submitter is not None:
            steps += [self._submitter.start(runs).wait, *self._flush]
        return _InTurn(steps)

    def read_small(self, shard: int, offsets: Sequence[int], nbytes: int) -> bytes:
        return self._files.read_small(shard, offsets, nbytes)

    def cancel(self) -> None:
        self._files.cancel()
        if self._submitter is not None:
            self._submitter.cancel()

    def close(self) -> None:
        self._cleanup.close()
        self.detach()

    def _attach(self, address: int, pages: Pages) -> None:
        self._submitter = self._driving(pages)
        self._attached.callback(self._submitter.close)
        self._ring = range(address, address + len(pages) * PAGE)

    def _run(self, extent: Extent) -> Run:
        lead = extent.offset % PAGE
        page, misplaced = divmod(extent.address - lead - self._ring.start, PAGE)
        # Nothing after this checks where the drive writes.
        if misplaced or extent.address + extent.nbytes > self._ring.stop:
            raise ValueError(f"{extent} does not lie on the ring's pages")
        block = self._copy.block(extent.shard, extent.offset - lead)
        return Run(block, page, -(-(lead + extent.nbytes) // PAGE))
