"""Picks the reader that `--io` asks for."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from ntransformer.errors import DeviceError
from ntransformer.options.loading import Options
from ntransformer.planning.plan import Plan
from ntransformer.progress import Progress
from ntransformer.storage import available
from ntransformer.storage.files import FileReader
from ntransformer.storage.reader import Reader, RingReader

if TYPE_CHECKING:
    from ntransformer.devices.cuda.device import CudaDevice

log = logging.getLogger(__name__)


def open_file_reader(paths: Sequence[Path], options: Options, plan: Plan) -> FileReader:
    # A model that is read only once may stay cached for the next start, if that is free.
    size = plan.vram_bytes + plan.ram_bytes + plan.disk_bytes + 2 * plan.draft_bytes
    cached = not plan.placement.top.uses_disk and size + plan.ram_bytes < 0.8 * available.free_ram()
    direct = not cached if options.io == "auto" else options.io != "buffered"
    return FileReader(paths, direct=direct, keep_cached=cached)


def open_reader(
    paths: Sequence[Path],
    options: Options,
    plan: Plan,
    gpu: "CudaDevice | None",
    cache: Path,
    progress: Progress,
    side_paths: Sequence[Path] = (),
) -> Reader:
    """For the model itself, which may stream. `side_paths` are those of `paths` that never do."""
    name = options.reader.name
    if name in ("auto", "direct", "buffered"):
        return open_file_reader(paths, options, plan)
    if not plan.placement.top.disk_ring:
        log.warning("No layer streams from the disk, so nothing is read through --io %s.", name)
        # A raw drive is opened all the same, so that a small model can try out its set-up.
        if name == "cufile":
            return open_file_reader(paths, options, plan)
    if name == "cufile" and gpu is None:
        log.warning("No GPUDirect Storage (the model runs on the CPU); using direct reads.")
        return open_file_reader(paths, options, plan)
    return open_ring_reader(paths, options, gpu, cache, progress, side_paths=side_paths)


def open_ring_reader(
    paths: Sequence[Path],
    options: Options,
    gpu: "CudaDevice | None",
    cache: Path,
    progress: Progress,
    *,
    side_paths: Sequence[Path] = (),
    quiet: bool = False,
) -> RingReader:
    name, address, lba = options.reader
    if gpu is None and (name != "vfio" or options.bar1_gpu is not None):
        wish = "GPUNVME_GPU_BDF" if name == "vfio" else f"--io {name}"
        raise DeviceError(f"{wish} needs a GPU, and the model runs on the CPU. Leave it out.")
    if gpu is not None and name == "cufile":
        from ntransformer.storage.cufile import CufileReader

        return CufileReader(paths, gpu.enter, quiet=quiet)

    from ntransformer.hardware import gpu_nvme
    from ntransformer.storage.nvme import vfio
    from ntransformer.storage.nvme.controller import Controller
    from ntransformer.storage.nvme.pci import Host
    from ntransformer.storage.nvme.raw_copy import RawCopy
    from ntransformer.storage.nvme.reader import RawReader

    with ExitStack() as opening:
        files = FileReader(paths, direct=True)
        opening.callback(files.close)
        controller = Controller(vfio.open_bus(Host().device(address)))
        opening.callback(controller.close)
        driving = window = None
        if gpu is not None and name == "gpu-nvme":
            driving = gpu_nvme.driven_by(gpu, controller)
        if gpu is not None and options.bar1_gpu is not None:
            window = gpu_nvme.window_into(gpu, Host().device(options.bar1_gpu), controller)
            opening.callback(window.close)
        copy = RawCopy([path for path in paths if path not in side_paths], lba, controller.drive)
        reader = RawReader(files, controller, copy, driving, window)
        opening.callback(reader.close)
        copy.check(reader.fetch, cache, progress)
        opening.pop_all()
    return reader


def assumed_rates(options: Options) -> dict[str, float]:
    """A raw drive is not the one that holds the file, so timing the file would say nothing."""
    if not options.reader.address:
        return {}
    from ntransformer.storage.nvme.pci import Host

    link = Host().device(options.reader.address).link()
    return {"disk": link.rate} if link else {}
