"""Fetches a checkpoint or GGUF files from the Hugging Face Hub."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ntransformer.errors import Error, ModelError, StorageError, first_line
from ntransformer.formats.convert.checkpoint import CONFIG, SMALL_FILES, weight_files
from ntransformer.formats.convert.config import read_config
from ntransformer.formats.gguf.writer import write_failure
from ntransformer.progress import Progress, silent
from ntransformer.sources.download import TIMEOUT_SECONDS, Download
from ntransformer.sources.hub_names import choose_files
from ntransformer.stored import digest

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)


def fetch_safetensors(repo: str, parent: Path, progress: Progress) -> Path:
    """A folder in `parent`, named after the revision, with all that a conversion reads."""
    revision = Revision(repo)
    folder = revision.fetch_settings(parent)
    revision.fetch(weight_files(folder), folder, progress)
    return folder


def fetch_gguf(repo: str, quant: str, folder: Path, progress: Progress) -> Path | None:
    """The model's first file, in `folder`, or None if the repository holds no GGUF model."""
    revision = Revision(repo)
    if not (names := choose_files(repo, quant, revision.files)):
        return None
    revision.fetch(names, folder, progress)
    return folder / names[0]


class HubFile(NamedTuple):
    url: str
    size: int
    sha256: str | None


class Revision:
    """The head of a repository's main branch."""

    def __init__(self, repo: str) -> None:
        from huggingface_hub import HfApi

        with explained(repo):
            info = HfApi().model_info(repo, files_metadata=True, timeout=TIMEOUT_SECONDS)
        self.repo, self.commit = repo, info.sha
        self.files = {file.rfilename: file for file in info.siblings or ()}

    def file(self, name: str) -> HubFile:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        if (file := self.files.get(name)) is None:
            raise ModelError(
                f"{self.repo} has no {name}. Choose a repository with the model as safetensors."
            )
        url = hf_hub_url(self.repo, name, revision=self.commit)
        with explained(self.repo):
            size = file.size or get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS).size or 0
        return HubFile(url, size, file.lfs.sha256 if file.lfs else None)

    def cached(self, name: str) -> Path | None:
        """By Hugging Face's own tools."""
        from huggingface_hub import try_to_load_from_cache

        kept = try_to_load_from_cache(self.repo, name, revision=self.commit)
        return Path(kept) if isinstance(kept, str) else None

    def fetch_settings(self, parent: Path) -> Path:
        """A folder in `parent`, named after the revision, with a checkpoint's small files."""
        folder = parent / digest(self.commit)
        self.fetch([CONFIG], folder, silent)
        # An unsupported model is refused before more is fetched.
        read_config(folder)
        self.fetch([name for name in SMALL_FILES if name in self.files], folder, silent)
        return folder

    def fetch(self, names: list[str], folder: Path, progress: Progress) -> None:
        """A file that is in Hugging Face's own cache is only linked to."""
        downloads = []
        with explained(self.repo, folder):
            for name in names:
                file, target = self.file(name), folder / name
                if target.exists() and target.stat().st_size == file.size:
                    continue
                target.unlink(missing_ok=True)
                target.parent.mkdir(parents=True, exist_ok=True)
                if kept := self.cached(name):
                    target.symlink_to(kept)
                else:
                    downloads.append(Download(file.url, target, file.size, file.sha256))
            _download(self.repo, downloads, folder, progress)


def _download(repo: str, downloads: list[Download], folder: Path, progress: Progress) -> None:
    total, finished = sum(each.size for each in downloads), 0
    _check_room(repo, total - sum(each.done for each in downloads), folder)

    def report(done: int) -> None:
        # The stage ends only when the last file is in place.
        if finished + done < total:
            progress("download", finished + done, total)

    for download in downloads:
        report(download.done)
        download.run(report)
        finished += download.size
    progress("download", total, total)


@contextmanager
def explained(repo: str, cache: Path | None = None) -> Iterator[None]:
    """`cache` is the folder that is being written to."""
    try:
        yield
    except Error:
        raise
    # What the client raises differs with its version and its transport, and has no common base.
    except Exception as error:
        raise _explain(repo, cache, error) from error


def _check_room(repo: str, needed: int, folder: Path) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise StorageError(
            f"Downloading {repo} needs {needed / 1e9:.2f} GB in {folder}, but that disk has "
            f"{free / 1e9:.2f} GB free. Free some space."
        )


def _explain(repo: str, cache: Path | None, error: Exception) -> Error:
    from huggingface_hub import errors

    causes: list[BaseException] = [error]
    while causes[-1].__cause__:
        causes.append(causes[-1].__cause__)
    statuses = [getattr(getattr(cause, "response", None), "status_code", None) for cause in causes]
    status = next(filter(None, statuses), None)

    if cache and isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return write_failure(cache, error)
    if any(isinstance(cause, errors.OfflineModeIsEnabled) for cause in causes):
        reason = "HF_HUB_OFFLINE is set. Unset it, or pass a local model"
    elif isinstance(error, errors.GatedRepoError):
        reason = "it is gated. Accept its terms on its page, then run `hf auth login`"
    elif isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        reason = "there is no such repository. Check the name; if private, run `hf auth login`"
    elif status in (401, 403):
        reason = f"the hub refused (HTTP {status}). Check HF_TOKEN and any proxy"
    elif status:
        reason = f"the hub answered HTTP {status}. Try again later, or pass a local model"
    else:
        detail = first_line(causes[-1])
        reason = f"the connection failed ({detail:.120}). Check the network, or pass a local model"
    return ModelError(f"Cannot download {repo}: {reason}.")
