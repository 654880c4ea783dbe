"""The KV of prompts, kept in a folder so that a later process need not compute it again.

A file is a header, the tokens, and then for each page a CRC-32 and the bytes. All is little-endian.
"""

import hashlib
import logging
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

import numpy as np

from ntransformer.decoding.loop import Loop
from ntransformer.decoding.sequence import Sequence
from ntransformer.errors import StorageError
from ntransformer.formats.gguf.model_file import user_path
from ntransformer.program.batch import PAGE_SIZE
from ntransformer.stored import atomic_write

log = logging.getLogger(__name__)

VERSION = 1
MOST_PROMPTS = 64
"""For one model. A server's clients must not be able to fill the disk."""

_MAGIC = b"NTPROMPT"
_HEADER = struct.Struct("<8sI32sIQ")
"""The magic, the version, the model's key, the number of pages and the bytes in each."""


class Pages(Protocol):
    def read_page(self, page: int) -> bytes: ...

    def write_page(self, page: int, data: bytes) -> None: ...


class SavedPrompts:
    """`identity` tells of everything that the bytes of a page depend on, bar the tokens."""

    def __init__(self, folder: Path, identity: str, loop: Loop, pages: Pages) -> None:
        self._folder, self._loop, self._pages = folder, loop, pages
        self._key = hashlib.sha256(f"{PAGE_SIZE} {identity}".encode()).digest()
        self._stem = f"{self._key.hex()[:16]}-v{VERSION}"
        self._page_bytes = len(pages.read_page(0))
        self._tokens: dict[Path, np.ndarray] = {}
        for path in folder.glob(f"{self._stem}-*.kv"):
            with self._reading(path):
                self._tokens[path] = self._read_tokens(path)
        if not self._tokens and any(folder.glob("*.kv")):
            log.warning("No prompt in %s was saved with this model, device and KV type.", folder)

    def recall(self, sequence: Sequence) -> None:
        """Caches as much of the prompt as any file has. A damaged one only costs time."""
        path, pages = self._best(sequence.tokens)
        if path is None:
            return
        tokens = self._tokens[path]
        first, stride = _HEADER.size + tokens.nbytes, 4 + self._page_bytes
        sound = True

        def fill(number: int, page: int) -> bool:
            nonlocal sound
            sound = False
            with suppress(OSError):
                data = os.pread(file.fileno(), stride, first + number * stride)
                sound = data[:4] == _checksum(tokens, number, data[4:])
            if sound:
                self._pages.write_page(page, data[4:])
            return sound

        with self._reading(path), path.open("rb") as file:
            self._loop.restore(sequence, pages, fill)
            if not sound:
                raise ValueError("it is damaged")

    def save(self, tokens: list[int]) -> None:
        """Keeps the whole pages of a prompt that has just been computed."""
        if self._best(tokens)[1] < len(tokens) // PAGE_SIZE:
            self._loop.export(tokens, lambda pages: self._save(tokens, pages))

    def _save(self, prompt: list[int], pages: list[int]) -> None:
        if len(pages) <= self._best(prompt)[1]:
            return
        tokens = np.array(prompt[: len(pages) * PAGE_SIZE], "<u4")
        known = list(self._tokens.items())
        outgrown = [path for path, old in known if np.array_equal(old, tokens[: len(old)])]
        if len(known) - len(outgrown) >= MOST_PROMPTS:
            raise StorageError(
                f"The prompt cache already holds {MOST_PROMPTS} prompts for this model. "
                "Delete some of its files, and start again."
            )
        path = self._folder / f"{self._stem}-{hashlib.sha256(tokens.tobytes()).hexdigest()[:16]}.kv"
        try:
            with atomic_write(path, durable=True, mode=0o600) as file:
                file.write(_HEADER.pack(_MAGIC, VERSION, self._key, len(pages), self._page_bytes))
                file.write(tokens.tobytes())
                for number, page in enumerate(pages):
                    data = self._pages.read_page(page)
                    file.write(_checksum(tokens, number, data) + data)
            self._tokens[path] = tokens
            for old in outgrown:
                self._tokens.pop(old, None)
                old.unlink(missing_ok=True)
        except OSError as error:
            raise StorageError(
                f"Cannot save the prompt in {self._folder}: {error.strerror}. "
                "Make room, or give --prompt-cache another folder."
            ) from None

    def _best(self, prompt: list[int]) -> tuple[Path | None, int]:
        """The file that shares the most pages with the prompt, and their number."""
        best, most, wanted = None, 0, np.array(prompt, "<u4")
        for path, tokens in list(self._tokens.items()):
            length = min(len(tokens), len(wanted))
            unlike = np.flatnonzero(tokens[:length] != wanted[:length])
            if (pages := int(unlike[0] if unlike.size else length) // PAGE_SIZE) > most:
                best, most = path, pages
        return best, most

    def _read_tokens(self, path: Path) -> np.ndarray:
        with path.open("rb") as file:
            *kind, pages, page_bytes = _HEADER.unpack(file.read(_HEADER.size))
            if (*kind, page_bytes) != (_MAGIC, VERSION, self._key, self._page_bytes):
                raise ValueError("it is for another model or version")
            size = _HEADER.size + pages * (4 * PAGE_SIZE + 4 + page_bytes)
            if os.fstat(file.fileno()).st_size != size:
                raise ValueError("it is damaged")
            return np.frombuffer(file.read(4 * PAGE_SIZE * pages), "<u4")

    @contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, struct.error) as error:
            reason = "it is damaged" if isinstance(error, struct.error) else error
            log.warning("Not using %s: %s.", path, getattr(error, "strerror", None) or reason)
            self._tokens.pop(path, None)


def open_saved_prompts(folder, file, options, loop, runner):
    from ntransformer.compression.calibration import identify

    lossy = (options.skip_threshold, options.early_exit, runner.plan.losses)
    facts = ("0.1.0", identify(file), runner.device.name, options.kv_type, lossy)
    return SavedPrompts(folder, repr(facts), loop, runner)


def prepare_folder(folder: str | os.PathLike[str]) -> Path:
    path = user_path(folder)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(
            f"Cannot use {path} as a folder: {error.strerror}. Give --prompt-cache another."
        ) from None
    return path


def _checksum(tokens: np.ndarray, number: int, data: bytes) -> bytes:
    own = tokens[number * PAGE_SIZE : (number + 1) * PAGE_SIZE]
    return zlib.crc32(data, zlib.crc32(own.tobytes())).to_bytes(4, "little")
