"""Fetches a checkpoint or GGUF files from the Hugging Face Hub."""

import errno
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ntransformer.errors import Error, ModelError, StorageError, first_line
from ntransformer.formats.convert.checkpoint import CONFIG, SMALL_FILES, weight_files
from ntransformer.formats.convert.config import read_config
from ntransformer.formats.gguf.writer import write_failure
from ntransformer.progress import Progress
from ntransformer.sources.download import TIMEOUT_SECONDS, Download
from ntransformer.sources.hub_names import choose_files

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)


def fetch_checkpoint(repo: str, progress: Progress, cache: Path | None = None) -> Path:
    """The folder of one revision's files, in `cache` or else in Hugging Face's own cache."""
    from huggingface_hub import constants

    cache = cache or Path(constants.HF_HUB_CACHE)
    with _explained(repo, cache):
        return _fetch(repo, progress, cache)


def fetch_gguf(repo: str, quant: str, folder: Path, progress: Progress) -> Path | None:
    """The model's first file, in `folder`, or None if the repository holds no GGUF model."""
    from huggingface_hub import HfApi, hf_hub_url, try_to_load_from_cache

    with _explained(repo, folder):
        info = HfApi().model_info(repo, files_metadata=True, timeout=TIMEOUT_SECONDS)
        offered = {file.rfilename: file for file in info.siblings or ()}
        names, downloads = choose_files(repo, quant, offered), []
        for name in names:
            file, target = offered[name], folder / name
            url = hf_hub_url(repo, name, revision=info.sha)
            size = file.size or _size(url)
            if target.exists() and target.stat().st_size == size:
                continue
            target.unlink(missing_ok=True)
            if isinstance(kept := try_to_load_from_cache(repo, name, revision=info.sha), str):
                target.parent.mkdir(parents=True, exist_ok=True)
                target.symlink_to(kept)
            else:
                downloads.append(Download(url, target, size, file.lfs.sha256 if file.lfs else None))
        _download(repo, downloads, folder, progress)
    return folder / names[0] if names else None


def cached_snapshot(repo: str) -> Path | None:
    """What Hugging Face's own tools have fetched of the main branch. Needs no network."""
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    try:
        return folder / "snapshots" / (folder / "refs/main").read_text().strip()
    except (OSError, ValueError):
        return None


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
def _explained(repo: str, cache: Path) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    # What the client raises differs with its version and its transport, and has no common base.
    except Exception as error:
        raise _explain(repo, cache, error) from error


def _size(url: str) -> int:
    from huggingface_hub import get_hf_file_metadata

    return get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS).size or 0


def _check_room(repo: str, needed: int, folder: Path) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise StorageError(
            f"Downloading {repo} needs {needed / 1e9:.2f} GB in {folder}, but that disk has "
            f"{free / 1e9:.2f} GB free. Free some space."
        )


def _fetch(repo: str, progress: Progress, cache: Path) -> Path:
    from huggingface_hub import HfApi, hf_hub_download, hf_hub_url

    info = HfApi().model_info(repo, timeout=TIMEOUT_SECONDS)
    offered = {file.rfilename for file in info.siblings or ()}

    def download(name: str, report: Callable[[int], None] = lambda done: None) -> Path:
        if name not in offered:
            raise ModelError(
                f"{repo} has no {name}. Choose a repository with the model as safetensors."
            )
        path = hf_hub_download(
            repo, name, revision=info.sha, cache_dir=cache, tqdm_class=_bar(report)
        )
        return Path(path)

    def size(name: str) -> int:
        return _size(hf_hub_url(repo, name, revision=info.sha)) if name in offered else 0

    folder = download(CONFIG).parent
    # An unsupported model is refused before its weights are fetched.
    read_config(folder)
    for name in SMALL_FILES:
        if name in offered:
            download(name)

    sizes = {name: size(name) for name in weight_files(folder)}
    needed = sum(nbytes for name, nbytes in sizes.items() if not (folder / name).exists())
    _check_room(repo, needed, folder)
    total, finished = sum(sizes.values()), 0

    def report(done: int) -> None:
        if finished + done < total:
            progress("download", finished + done, total)

    for name, nbytes in sizes.items():
        report(0)
        download(name, report)
        finished += nbytes
    progress("download", total, total)
    return folder


def _bar(report: Callable[[int], None]) -> Any:
    """A progress bar class for the client that draws nothing and calls `report`."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0

        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})  # type: ignore[no-untyped-call]
            self._done = options.get("initial") or 0

        def update(self, n: float | None = 1) -> None:
            self._done += int(n or 0)
            report(self._done)

        # With these two, Xet transfers share this bar and do not open a second one.
        def update_transfer(self, n: int) -> None:
            """Bytes on the wire are compressed, so they do not add up to the file's size."""

        def set_transfer_postfix_str(self, text: str, refresh: bool = False) -> None:
            """Nothing is drawn."""

    return Bar


def _explain(repo: str, cache: Path, error: Exception) -> Error:
    from huggingface_hub import errors

    causes: list[BaseException] = [error]
    while causes[-1].__cause__:
        causes.append(causes[-1].__cause__)
    statuses = [getattr(getattr(cause, "response", None), "status_code", None) for cause in causes]
    status = next(filter(None, statuses), None)

    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return write_failure(cache, error)
    if "No space left" in str(error):
        return write_failure(cache, OSError(errno.ENOSPC, "No space left on device"))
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
