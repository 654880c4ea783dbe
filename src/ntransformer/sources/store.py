"""The folder of the cache that holds fetched and converted models."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from ntransformer.errors import StorageError
from ntransformer.stored import cache_folder

CACHE_FOLDER = "models-v1"
"""The version goes up when the converter's output changes in a way that matters."""

_log = logging.getLogger(__name__)


def models_folder(cache: Path | None = None) -> Path:
    return (cache or cache_folder()) / CACHE_FOLDER


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Holds the folder's lock, which the kernel releases if its holder dies."""
    from filelock import FileLock, Timeout

    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock")
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            _log.warning("Waiting for another run that is preparing a model in %s", folder)
            held = lock.acquire()
        with held:
            yield
    except OSError as error:
        raise StorageError(
            f"Cannot write the cache {folder}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a writable folder with space."
        ) from error
