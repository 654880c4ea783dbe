"""Turns what a user names as the model into the path of a GGUF file."""

import contextlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

from ntransformer.errors import ModelError
from ntransformer.formats.gguf import diagnosis
from ntransformer.formats.gguf.model_file import open_model, user_path
from ntransformer.progress import Progress, silent
from ntransformer.sources import hub_names, ollama
from ntransformer.sources.store import models_folder, writing_to
from ntransformer.stored import digest

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_log = logging.getLogger(__name__)


def resolve(
    model: str | os.PathLike[str] | None, progress: Progress = silent, cache: Path | None = None
) -> Path:
    """None, the default model, and Hugging Face folders are converted to Q8_0 once, in `cache`.

    An hf: name is downloaded there once. Other paths are left for `open_model` to judge.
    """
    if model is None:
        return _default_model(progress, models_folder(cache))
    if not os.fspath(model):
        raise ModelError("The model's path is empty. Pass a GGUF file.")
    path = user_path(model)
    if isinstance(model, str) and not os.path.lexists(path):
        if model.startswith(hub_names.PREFIX):
            return _from_hub(*hub_names.parse(model), progress, models_folder(cache))
        if model.startswith(ollama.PREFIX):
            return ollama.find_blob(model)
        if model.startswith(("http://", "https://", "hf.co/", "huggingface.co/")):
            raise ModelError(
                f"{model:.200} is an address. Write hf:OWNER/REPO[:QUANT], or download the file."
            )
    if is_checkpoint(path):
        return _converted_folder(path, progress, models_folder(cache))
    return path


def is_checkpoint(path: Path) -> bool:
    """Repositories of GGUF files often carry a config.json too."""
    try:
        names = [child.name for child in path.iterdir()]
    except OSError:
        return False
    suffixes = {Path(name).suffix for name in names}
    return ".safetensors" in suffixes or ("config.json" in names and ".gguf" not in suffixes)


def _default_model(progress: Progress, models: Path) -> Path:
    target = models / f"{DEFAULT_MODEL.partition('/')[2]}-Q8_0.gguf"
    return _cached(target, lambda: _convert_repository(DEFAULT_MODEL, "q8_0", target, progress))


def _convert_repository(repo: str, type: str, target: Path, progress: Progress) -> None:
    import shutil

    from ntransformer.formats.convert.converter import TYPES, convert
    from ntransformer.sources.hub import fetch_safetensors

    if type not in TYPES:
        raise ModelError(
            f"{repo} holds no GGUF, and can be converted only to {', '.join(TYPES)}. "
            f"For {type.upper()}, choose a repository whose name ends in -GGUF."
        )
    name = repo.partition("/")[2]
    downloads = target.with_name(f"{name}.download")
    _log.info("Fetching %s into %s", repo, target.parent)
    folder = fetch_safetensors(repo, downloads, progress)
    try:
        convert(folder, target, type, progress, overwrite=True, name=name)
    except ModelError:
        # A bad download is dropped. One that met a full disk or Ctrl-C is kept for next time.
        shutil.rmtree(downloads, ignore_errors=True)
        raise
    shutil.rmtree(downloads, ignore_errors=True)


def _from_hub(repo: str, quant: str, progress: Progress, models: Path) -> Path:
    """A link remembers which file a name led to, so that the hub is asked only once."""
    folder = models / "hf" / repo.lower()
    link = folder / f".choice-{digest(quant.upper())}"

    def fetch() -> Path:
        from ntransformer.sources.hub import fetch_gguf

        if path := fetch_gguf(repo, quant, folder, progress):
            return path
        type = quant.lower() or "q8_0"
        path = folder / f"{repo.partition('/')[2]}-{type.upper()}.gguf"
        if not _is_whole(path):
            _convert_repository(repo, type, path, progress)
        return path

    def build() -> None:
        path = fetch()
        link.unlink(missing_ok=True)
        link.symlink_to(path.relative_to(folder))

    def chosen() -> Path:
        return folder / link.readlink()

    if link.is_symlink() and _is_whole(chosen()):
        if not hub_names.is_passed_over(str(link.readlink()), quant):
            return chosen()
        # Release 0.1.0 could take a draft head for the model.
        with writing_to(folder):
            link.unlink(missing_ok=True)
    try:
        _cached(link, build)
    except ModelError as error:
        if not (kept := _kept(repo, quant, folder)):
            raise
        _log.warning("%s Using %s, which was fetched before.", error, kept)
        return _converted_folder(kept, progress, models) if kept.is_dir() else kept
    return chosen()


def _kept(repo: str, quant: str, folder: Path) -> Path | None:
    """What was fetched under another name, such as without its QUANT, or by the hub's own tools."""
    from ntransformer.sources.hub import cached_snapshot

    for place in filter(None, (folder, cached_snapshot(repo))):
        names = [str(path.relative_to(place)) for path in place.rglob("*.gguf")]
        with contextlib.suppress(ModelError):
            if files := hub_names.choose_files(repo, quant, names):
                return place / files[0]
        if quant.lower() in ("", "q8_0") and is_checkpoint(place):
            return place
    return None


def _converted_folder(folder: Path, progress: Progress, models: Path) -> Path:
    try:
        folder = folder.resolve()
        files = [(file.name, file.stat()) for file in sorted(folder.iterdir()) if file.is_file()]
    except OSError as error:
        raise diagnosis.unreadable(folder, error) from error
    place = digest(str(folder))
    state = digest([(name, status.st_size, status.st_mtime_ns) for name, status in files])
    target = models / f"{folder.name[:40]}-{place}-{state}-Q8_0.gguf"

    def build() -> None:
        from ntransformer.formats.convert.converter import convert

        _log.warning("Converting %s to Q8_0, once, as %s", folder, target)
        convert(folder, target, "q8_0", progress, overwrite=True)
        for older in models.glob(f"*-{place}-*.gguf"):
            if older != target:
                older.unlink(missing_ok=True)

    return _cached(target, build)


def _cached(target: Path, build: Callable[[], None]) -> Path:
    if _is_whole(target):
        return target
    with writing_to(target.parent):
        if not _is_whole(target):
            # Under the lock, any partial file is what a killed run left behind.
            for partial in target.parent.glob("*.partial"):
                partial.unlink()
            build()
    return target


def _is_whole(path: Path) -> bool:
    try:
        open_model(path)
    except ModelError:
        return False
    return True
