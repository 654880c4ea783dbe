"""Joins a raw drive to the GPU, since neither's package may know the other."""

import ctypes
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from ntransformer.devices.base import Fence
from ntransformer.devices.cuda.nvme import Failure, NvmeKernel, Outcome, QueueLayout
from ntransformer.errors import DeviceError, StorageError
from ntransformer.storage.nvme.bar1 import Bar1, open_bar1
from ntransformer.storage.nvme.bus import PAGE, Pages
from ntransformer.storage.nvme.controller import Controller
from ntransformer.storage.nvme.pci import PciDevice
from ntransformer.storage.nvme.pump import Run
from ntransformer.storage.nvme.reader import Driving

if TYPE_CHECKING:
    from ntransformer.devices.cuda.device import CudaDevice

SILENT_SECONDS = 4.0
"""Below the five seconds after which a desktop's watchdog may end a kernel, and the context."""


def driven_by(gpu: "CudaDevice", controller: Controller) -> Driving:
    _check_no_iommu(controller, "--io gpu-nvme", "Use --io vfio")
    return partial(GpuSubmitter, gpu, controller)


def window_into(gpu: "CudaDevice", card: PciDevice, controller: Controller) -> Bar1:
    if card.address != gpu.pci_address:
        raise DeviceError(
            f"GPUNVME_GPU_BDF is {card.address}, but the model runs on the GPU at "
            f"{gpu.pci_address}. Change it, or --device."
        )
    _check_no_iommu(controller, "Reading into VRAM through BAR1", "Unset GPUNVME_GPU_BDF")
    return open_bar1(card, gpu.memory().total, gpu.upload)


def _check_no_iommu(controller: Controller, wish: str, instead: str) -> None:
    if controller.bus.is_translated:
        raise StorageError(
            f"{wish} needs the IOMMU off. {instead}, or see 'ntransformer nvme setup --help'."
        )


@dataclass(slots=True)
class _Spell:
    """The launches between two cancellations, which share the kernel's one record of failure."""

    final: Outcome | None = None


@dataclass(frozen=True, slots=True)
class _Reading:
    submitter: "GpuSubmitter"
    spell: _Spell
    serial: int
    fence: Fence

    def wait(self) -> None:
        self.fence.wait()
        self.submitter.judge(self.spell, self.serial)


class GpuSubmitter:
    """The CPU launches one kernel for each op's matrices, and sleeps until it has ended."""

    def __init__(self, gpu: "CudaDevice", controller: Controller, pages: Pages) -> None:
        self._controller = controller
        queue = controller.new_queue()
        registers = ctypes.addressof(ctypes.c_char.from_buffer(controller.bus.registers))
        layout = QueueLayout(
            memory=range(queue.memory.address, queue.memory.address + queue.memory.nbytes),
            list_pages=queue.pages[2:],
            submission_bell=registers + queue.submission_bell,
            completion_bell=registers + queue.completion_bell,
            bells_are_mmio=controller.bus.is_mmio,
            entries=queue.entries,
            depth=queue.depth,
            most_pages=controller.most_pages,
            blocks_per_page=PAGE // controller.drive.block_bytes,
            namespace=controller.namespace,
        )
        self._kernel: NvmeKernel = gpu.nvme_kernel(layout, pages, SILENT_SECONDS)
        self._lock = threading.Lock()
        self._spell = _Spell()

    def start(self, runs: Sequence[Run]) -> _Reading:
        with self._lock:
            return _Reading(self, self._spell, *self._kernel.start(runs))

    def judge(self, spell: _Spell, serial: int) -> None:
        with self._lock:
            outcome = spell.final or self._kernel.outcome()
        if serial <= outcome.finished:
            return
        if outcome.failure == Failure.READ_ERROR:
            raise self._controller.read_error(outcome.block, outcome.status)
        raise self._abandon_if_lost(outcome) or CancelledError()

    def cancel(self) -> None:
        with self._lock:
            try:
                self._kernel.stop()
            except DeviceError:
                self._controller.abandon("lost the GPU that was driving it")
                raise
            outcome = self._kernel.outcome()
            self._spell.final, self._spell = outcome, _Spell()
            if self._abandon_if_lost(outcome) is None:
                self._kernel.resume()

    def close(self) -> None:
        try:
            self.cancel()
        finally:
            self._spell.final = self._kernel.outcome()
            self._kernel.close()

    def _abandon_if_lost(self, outcome: Outcome) -> StorageError | None:
        if outcome.failure == Failure.SILENT:
            return self._controller.abandon(f"was silent for {SILENT_SECONDS:g} s")
        if outcome.failure == Failure.UNKNOWN_TAG:
            return self._controller.abandon("completed a command that it was never given")
        return None
