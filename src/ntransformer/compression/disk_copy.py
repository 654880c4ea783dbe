"""Requantized matrices that stream from the disk need a file, so they get one in the cache."""

import logging
import os
import shutil
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from ntransformer.compression.requantizer import Requantizer
from ntransformer.errors import StorageError
from ntransformer.formats.gguf.model_file import ModelFile
from ntransformer.formats.tensor import Tensor
from ntransformer.planning.packing import footprint, pack
from ntransformer.planning.placement import Placement, Tier
from ntransformer.program.ops import Linear, matrices
from ntransformer.program.rewrites import Requantized
from ntransformer.progress import Progress
from ntransformer.storage.files import FileReader
from ntransformer.stored import atomic_write, digest

log = logging.getLogger(__name__)

FOLDER = "requantized-v1"
"""The version covers the quantizer too. A file is bare blocks; its name says which."""

ABANDONED_SECONDS = 600


def with_disk_copy(
    placement: Placement,
    file: ModelFile,
    requantizer: Requantizer,
    cache: Path,
    calibration_key: str,
    progress: Progress,
) -> tuple[Placement, tuple[Path, ...]]:
    """The placement with the copy as one more shard, and all the shards' paths.

    A model has one copy at a time: a budget that streams other matrices replaces it.
    """
    program = placement.program
    streamed = (
        matrix for op in placement.ops_in(Tier.DISK) for matrix in matrices(program.ops[op])
    )
    made = [matrix for matrix in streamed if isinstance(matrix, Requantized)]
    if not made:
        return placement, file.paths
    offsets = pack(made, 0, on_host=False)
    model, contents = digest(file.paths[0].resolve()), digest((calibration_key, offsets))
    path = cache / FOLDER / f"{model}-{contents}.blocks"
    try:
        if not path.is_file() or path.stat().st_size != footprint(made):
            path.parent.mkdir(parents=True, exist_ok=True)
            _remove_stale(path, model)
            _write(path, made, offsets, file, requantizer, progress)
    except OSError as error:
        raise _no_copy(path, footprint(made), str(error.strerror)) from error

    shard = len(file.paths)
    stored = {m.name: Tensor(m.name, m.type, m.shape, offsets[m.name], shard) for m in made}
    ops = (
        replace(op, weights=tuple(stored.get(weight.name, weight) for weight in op.weights))
        if isinstance(op, Linear)
        else op
        for op in program.ops
    )
    return replace(placement, program=replace(program, ops=tuple(ops))), (*file.paths, path)


def _remove_stale(wanted: Path, model: str) -> None:
    """The model's other copies, and what killed runs left. Another run may be writing right now."""
    for path in wanted.parent.glob(f"{model}-*"):
        with suppress(FileNotFoundError):
            abandoned = time.time() - path.stat().st_mtime > ABANDONED_SECONDS
            if path != wanted and (path.suffix == wanted.suffix or abandoned):
                path.unlink()


def _write(
    path: Path,
    made: list[Requantized],
    offsets: Mapping[str, int],
    file: ModelFile,
    requantizer: Requantizer,
    progress: Progress,
) -> None:
    total = footprint(made)
    if shutil.disk_usage(path.parent).free < total:
        raise _no_copy(path, total, "the disk has too little room")
    log.warning("Writing %.0f MiB of requantized matrices to %s.", total / 2**20, path)
    with (
        atomic_write(path) as stream,
        closing(FileReader(file.paths, direct=False)) as reader,
    ):
        for matrix in made:
            progress("write", stream.seek(offsets[matrix.name]), total)
            for rows in requantizer.rows(reader, matrix, range(matrix.rows)):
                stream.write(rows.data)
        stream.truncate(total)
        # Only pages that have reached the disk can leave the page cache.
        os.fsync(stream.fileno())
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    progress("write", total, total)


def _no_copy(path: Path, nbytes: int, reason: str) -> StorageError:
    return StorageError(
        f"--requant-q4k cannot keep its {nbytes / 2**20:,.0f} MiB copy in {path.parent}: {reason}. "
        "Set XDG_CACHE_HOME to another drive, or leave the flag out."
    )
