"""Where the engine keeps files of its own, and how it writes them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def cache_folder() -> Path:
    from platformdirs import user_cache_path

    return user_cache_path("ntransformer")


def log_folder() -> Path:
    """A log grows in place and has no version, so it does not belong in the cache."""
    from platformdirs import user_log_path

    return user_log_path("ntransformer")


def digest(facts: object) -> str:
    """For the name of a file that holds only while the facts do."""
    import hashlib

    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


@contextmanager
def atomic_write(path: Path, *, durable: bool = False, mode: int = 0o666) -> Iterator[BinaryIO]:
    """The file gets its name once it is complete, and with `durable` once it is on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not the process's id: containers that share a cache have the same ones.
    partial = path.with_suffix(f".{os.urandom(6).hex()}.part")
    try:
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
