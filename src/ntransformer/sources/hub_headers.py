"""Reads the headers of files on the hub by ranges, and keeps them for a week.

A plan is often asked for again with other flags, and a repository's headers can add up to 300 MB.
"""

import contextlib
import json
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, TypeVar

from ntransformer.errors import ModelError
from ntransformer.formats.convert.checkpoint import MAX_HEADER_BYTES
from ntransformer.formats.gguf import diagnosis
from ntransformer.formats.gguf.header import Header, parse_header
from ntransformer.sources import hub_names
from ntransformer.sources.download import Beginning
from ntransformer.sources.hub import Revision, explained
from ntransformer.sources.store import glob
from ntransformer.stored import atomic_write, cache_folder, digest

CACHE_FOLDER = "headers-v1"
KEPT_SECONDS = 7 * 24 * 3600

T = TypeVar("T")


def headers_folder(repo: str) -> Path:
    return cache_folder() / CACHE_FOLDER / digest(repo.lower())


def drop_old_headers(keeping: str) -> None:
    """Those of the repositories, `keeping` aside, from which none has been fetched lately."""
    for folder in glob(cache_folder() / CACHE_FOLDER, "*"):
        with contextlib.suppress(OSError):
            is_old = time.time() - folder.stat().st_mtime > KEPT_SECONDS
            if is_old and folder != headers_folder(keeping):
                shutil.rmtree(folder)


def kept_header(revision: Revision, name: str) -> Path:
    file = revision.file(name)
    return headers_folder(revision.repo) / f"{digest(file.sha256 or file.url)}.header"


def gguf_header(revision: Revision, name: str) -> Header:
    return _read(revision, name, parse_header)


def safetensors_names(revision: Revision, name: str) -> list[str]:
    def parse(path: Path, file: BinaryIO, _file_bytes: int) -> list[str]:
        if (length := int.from_bytes(file.read(8), "little")) > MAX_HEADER_BYTES:
            raise diagnosis.over_limit(path, f"{length:,} bytes", MAX_HEADER_BYTES)
        try:
            return list(json.loads(file.read(length)).keys())
        except (ValueError, AttributeError, RecursionError):
            raise diagnosis.damaged(path, "its header is no JSON object") from None

    return _read(revision, name, parse)


def _read(revision: Revision, name: str, parse: Callable[[Path, BinaryIO, int], T]) -> T:
    """`parse` leaves the file at the header's end."""
    file, kept = revision.file(name), kept_header(revision, name)
    shown = Path(f"{hub_names.PREFIX}{revision.repo}:{name}")
    with contextlib.suppress(OSError, ModelError), kept.open("rb") as copy:
        return parse(shown, copy, file.size)
    with explained(revision.repo), Beginning(file.url, file.size) as beginning:
        found = parse(shown, beginning, file.size)
        # The copy only saves time, so a cache that cannot be written is no reason to stop.
        with contextlib.suppress(OSError), atomic_write(kept) as copy:
            copy.write(beginning.getvalue()[: beginning.tell()])
    return found
