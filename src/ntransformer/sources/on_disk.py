"""Lists the GGUF files that this machine already has, in the places where models gather."""

import contextlib
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ntransformer.sources import ollama
from ntransformer.sources.store import models_folder


class Stored(NamedTuple):
    name: str
    """As -m would take it."""
    path: Path
    nbytes: int


def other_files(model: Sequence[Path], ollama_store: str | None) -> Iterator[Stored]:
    """Each once, however many links lead to it, and none of the model's own shards."""
    seen = set()
    for path in model:
        with contextlib.suppress(OSError):
            status = path.stat()
            seen.add((status.st_dev, status.st_ino))
    for name, path in _named_paths(model[0], ollama_store):
        try:
            status = path.stat()
        except OSError:
            continue
        if stat.S_ISREG(status.st_mode) and (status.st_dev, status.st_ino) not in seen:
            seen.add((status.st_dev, status.st_ino))
            yield Stored(name, path, status.st_size)


def _named_paths(model: Path, ollama_store: str | None) -> Iterator[tuple[str, Path]]:
    from huggingface_hub import constants

    # The model may lie in a home folder, so its own is not searched to any depth.
    places = [
        (folder, pattern)
        for folder in dict.fromkeys((model.parent, Path(os.path.realpath(model)).parent))
        for pattern in ("*.gguf", "[Mm][Tt][Pp]/*.gguf")
    ]
    places.append((models_folder(), "**/*.gguf"))
    places.append((Path(constants.HF_HUB_CACHE), "models--*/snapshots/*/**/*.gguf"))
    for folder, pattern in places:
        with contextlib.suppress(OSError):
            yield from ((str(path), path) for path in sorted(folder.glob(pattern)))
    yield from ollama.pulled_blobs(ollama_store)
