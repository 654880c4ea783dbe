"""Times every reader that can be used here, on the same tensors and with the same requests."""

import os
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import cycle
from typing import TYPE_CHECKING

from ntransformer.devices.cuda import presence
from ntransformer.errors import DeviceError, Error, StorageError
from ntransformer.formats.gguf.model_file import ModelFile
from ntransformer.hardware import probes
from ntransformer.hardware.readers import open_ring_reader
from ntransformer.options.loading import RAW_READERS, READERS, Options
from ntransformer.planning.packing import BLOCK
from ntransformer.progress import Progress
from ntransformer.storage.cufile import CufileReader
from ntransformer.storage.files import FileReader
from ntransformer.storage.memory import HostBuffer
from ntransformer.storage.reader import Reader
from ntransformer.stored import cache_folder

if TYPE_CHECKING:
    from ntransformer.devices.cuda.device import CudaDevice


@dataclass(frozen=True, slots=True)
class ReaderTiming:
    reader: str
    into: str | None = None
    gb_s: float | None = None
    cpu_seconds_per_gb: float | None = None
    """Of this process, in the kernel too. The kernel's own threads are not counted."""
    reason: str | None = None
    """Why it was not timed."""


def time_readers(file: ModelFile, options: Options, progress: Progress) -> list[ReaderTiming]:
    names = [name for name in READERS if name != "auto"]
    timings: list[ReaderTiming] = []
    with ExitStack() as cleanup:
        gpu = _open_gpu(options, cleanup)
        for name in names:
            progress("bench", len(timings), len(names))
            try:
                timings.append(_time(name, file, options, gpu, progress))
            except Error as error:
                timings.append(ReaderTiming(name, reason=str(error)))
    progress("bench", len(names), len(names))
    return timings


def _open_gpu(options: Options, cleanup: ExitStack) -> "CudaDevice | None":
    if options.device == "cpu":
        return None
    try:
        presence.check_driver()
        from ntransformer.devices.cuda.device import CudaDevice
        from ntransformer.devices.cuda.driver import Driver

        driver = Driver(int(options.device.partition(":")[2] or 0), cache_folder())
    except DeviceError:
        if options.device != "auto":
            raise
        return None
    return cleanup.enter_context(closing(CudaDevice(driver)))


def _time(
    name: str, file: ModelFile, options: Options, gpu: "CudaDevice | None", progress: Progress
) -> ReaderTiming:
    chosen, room = options.reader, probes.disk_room()
    if name in ("cufile", "gpu-nvme") and gpu is None:
        return ReaderTiming(name, reason="It needs a GPU.")
    if name in RAW_READERS and not chosen.address:
        return ReaderTiming(name, reason="No raw drive is named in GPUNVME_PCI_BDF.")
    if name == "gpu-nvme" != chosen.name:
        return ReaderTiming(name, reason="Only with --io gpu-nvme, since it has frozen a machine.")
    buffer = HostBuffer(room)
    buffer.array.fill(1)
    ring, into = buffer.address, "RAM"
    with ExitStack() as cleanup:
        reader: Reader
        if name in ("direct", "buffered"):
            reader = files = FileReader(file.paths, direct=name == "direct", quiet=True)
            cleanup.callback(reader.close)
            _evict(file)
        else:
            in_vram = 0
            if gpu is not None:
                in_vram = cleanup.enter_context(gpu.borrow(room + BLOCK))
                in_vram += -in_vram % BLOCK
            io = f"{name}:{chosen.address}@{chosen.lba}" if name in RAW_READERS else name
            cache = cache_folder()
            reader = open_ring_reader(
                file.paths, replace(options, io=io), gpu, cache, progress, quiet=True
            )
            cleanup.callback(reader.close)
            if in_vram and reader.attach_device(in_vram, room):
                ring, into = in_vram, "VRAM"
            elif isinstance(reader, CufileReader):
                raise StorageError(f"{reader.refusal}.")
            else:
                reader.attach_host(ring, room)
        tensors = cycle(tensor for tensor in file.tensors.values() if len(tensor.shape) > 1)
        began = time.process_time()
        nbytes, seconds = probes.read_for_a_while(reader, tensors, ring)
        cpu_seconds = time.process_time() - began
    if name == "direct" and not files.direct:
        return ReaderTiming(name, reason="This file system has no O_DIRECT.")
    return ReaderTiming(name, into, nbytes / seconds / 1e9, cpu_seconds / (nbytes / 1e9))


def _evict(file: ModelFile) -> None:
    """Or buffered reads would time the page cache."""
    for path in file.paths if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
