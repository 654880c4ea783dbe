"""Plans a model whose weights may not be on this machine yet."""

import math
import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from ntransformer.engine.draft_gain import UNMEASURED_DISK
from ntransformer.engine.draft_search import nbytes
from ntransformer.engine.wiring import plan_model
from ntransformer.errors import StorageError
from ntransformer.formats.gguf.model_file import ModelFile
from ntransformer.formats.quant import F32
from ntransformer.formats.tensor import Tensor
from ntransformer.hardware.machine import Machine
from ntransformer.options.loading import Options
from ntransformer.planning.plan import Plan
from ntransformer.progress import Progress, silent
from ntransformer.sources.store import models_folder
from ntransformer.storage.files import FileReader
from ntransformer.stored import cache_folder

SCRATCH_BYTES = 256 << 20
_PIECE = 4 << 20


def plan_ahead(
    file: ModelFile,
    options: Options,
    link: str | None = None,
    disk: str | None = None,
    *,
    draft_file: ModelFile | None = None,
    progress: Progress = silent,
    quiet: bool = False,
) -> Plan:
    """As `plan_model`. For an outline, the disk that is timed is the one that would hold it."""

    def planned(disk: str | float | None, quiet: bool = quiet) -> Plan:
        return plan_model(
            file, options, link, disk, draft_file=draft_file, progress=progress, quiet=quiet
        )

    if not file.outline_of or disk is not None or options.reader.address:
        return planned(disk)
    plan = planned(UNMEASURED_DISK)
    if not plan.placement.top.uses_disk:
        plan = plan.at(replace(plan.rates, disk=math.inf))
    elif rate := _rate_of_cache(min(SCRATCH_BYTES, nbytes(file)), options, progress):
        plan = planned(rate, quiet=True)
    else:
        return plan
    return replace(plan, assumed=tuple(name for name in plan.assumed if name != "disk"))


def _rate_of_cache(size: int, options: Options, progress: Progress) -> float | None:
    """None if it cannot be written to. One rate serves all sizes, so that they compare fairly."""
    folder, direct = models_folder(), options.io != "buffered"
    place = f"{folder}, {'direct' if direct else 'buffered'}, {size.bit_length() // 4}"
    measure = partial(_time_scratch_file, folder, math.ceil(size / _PIECE), direct)
    try:
        return Machine(None, 1, cache_folder(), progress=progress).disk_rate(place, measure)
    except (OSError, StorageError):
        progress("measure", 1, 1)
        return None


def _time_scratch_file(folder: Path, pieces: int, direct: bool) -> float:
    from ntransformer.hardware.probes import disk_rate

    folder.mkdir(parents=True, exist_ok=True)
    # It has no name, so a killed run leaves nothing. It is random, since a disk may compress.
    with tempfile.TemporaryFile(dir=folder) as scratch:
        for _ in range(pieces):
            scratch.write(os.urandom(_PIECE))
        scratch.flush()
        os.fsync(descriptor := scratch.fileno())
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        reader = FileReader([Path(f"/dev/fd/{descriptor}")], direct=direct, quiet=True)
        return disk_rate(reader, [Tensor("scratch", F32, (pieces, _PIECE // F32.block_bytes))])
