"""The folder of the cache that holds fetched and converted models."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from ntransformer.errors import StorageError
from ntransformer.stored import cache_folder, digest

CACHE_FOLDER = "models-v1"
"""The version goes up when the converter's output changes in a way that matters."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_NAME = f"hf:{DEFAULT_MODEL}:Q8_0"

_SPELLING = ".spelling-v1"
"""A link whose text is the repository's name, since its folder's is in lower case."""

_log = logging.getLogger(__name__)


def models_folder(cache: Path | None = None) -> Path:
    return (cache or cache_folder()) / CACHE_FOLDER


def default_path(models: Path) -> Path:
    return models / f"{DEFAULT_MODEL.partition('/')[2]}-Q8_0.gguf"


def repository_folder(repo: str, models: Path) -> Path:
    return models / "hf" / repo.lower()


def keep_spelling(repo: str, folder: Path) -> None:
    with contextlib.suppress(OSError):
        (folder / _SPELLING).symlink_to(repo)


def repository_of(folder: Path) -> str:
    repo = f"{folder.parent.name}/{folder.name}"
    with contextlib.suppress(OSError):
        if (spelt := str((folder / _SPELLING).readlink())).lower() == repo:
            return spelt
    return repo


def checkpoints_folder(repo: str, models: Path) -> Path:
    return models / "checkpoints" / repo.lower()


def choice_link(folder: Path, quant: str) -> Path:
    """It remembers which file a name led to, so that the hub is asked only once."""
    return folder / f".choice-{digest(quant.upper())}"


def hub_snapshots() -> dict[str, tuple[Path | None, list[Path]]]:
    """By repository in Hugging Face's own cache: its main branch, and all its revisions."""
    from huggingface_hub import constants

    found = {}
    for folder in glob(Path(constants.HF_HUB_CACHE), "models--*"):
        main = None
        with contextlib.suppress(OSError, ValueError):
            main = folder / "snapshots" / (folder / "refs/main").read_text().strip()
        repo = folder.name.removeprefix("models--").replace("--", "/")
        found[repo] = main, glob(folder, "snapshots/*")
    return found


def glob(folder: Path, pattern: str) -> list[Path]:
    """Sorted, and empty if the folder cannot be read."""
    try:
        return sorted(folder.glob(pattern))
    except OSError:
        return []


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
