"""Where the engine keeps files of its own, and how it writes them."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_PARTIAL = ".ntransformer.partial"
_OPEN_FILES = Path("/proc/self/fd")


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
    """The file gets its name once it is complete, and with `durable` once it is on the disk.

    Until then it has no name, so a kill leaves nothing. On a file system that cannot do that it
    has a passing one, and the next write to the folder removes what a kill has left.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path)
    # Not the process's id: containers that share a cache have the same ones.
    partial = path.with_name(f"{path.name[:50]}.{os.urandom(6).hex()}{_PARTIAL}")
    try:
        with os.fdopen(_open_locked(partial, mode), "wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
            # NFS tells of a failed write only at a close, and the lock must outlast the rename.
            os.close(os.dup(file.fileno()))
            # A link cannot replace a file, so even a nameless one goes by way of the passing name.
            if not partial.exists():
                _link(file.fileno(), partial)
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def _open_locked(partial: Path, mode: int) -> int:
    """The lock ends with the process, which is how others tell that the file was abandoned."""
    while True:
        nameless = _open_nameless(partial.parent, mode)
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        descriptor = os.open(partial, flags, mode) if nameless is None else nameless
        with suppress(OSError):  # where there are no locks, nothing counts as abandoned
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if nameless is not None or partial.exists():
            return descriptor
        os.close(descriptor)  # another run removed it before it was locked


def _open_nameless(folder: Path, mode: int) -> int | None:
    try:
        return os.open(folder, os.O_RDWR | os.O_TMPFILE, mode) if _OPEN_FILES.is_dir() else None
    except OSError:
        return None


def _link(descriptor: int, name: Path) -> None:
    # Only with a folder's descriptor does Python follow the link to the open file.
    folder = os.open(_OPEN_FILES, os.O_RDONLY)
    try:
        os.link(str(descriptor), name, src_dir_fd=folder)
    finally:
        os.close(folder)


def _remove_abandoned(beside: Path) -> None:
    """Earlier releases' names could be another program's, so they count only for the same file."""
    name, stem = re.escape(beside.name[:50]), re.escape(beside.stem)
    earlier = re.compile(rf"{name}\.[0-9a-f]{{8}}\.partial|{stem}\.[0-9a-f]{{12}}\.part")
    for path in beside.parent.glob("*.part*"):
        if path.name.endswith(_PARTIAL) or earlier.fullmatch(path.name):
            with suppress(OSError), path.open("r+b", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
