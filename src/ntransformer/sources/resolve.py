"""Turns what a user names as the model into the path of a GGUF file."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeGuard

from ntransformer.errors import ModelError
from ntransformer.formats.gguf import diagnosis
from ntransformer.formats.gguf.model_file import ModelFile, open_model, user_path
from ntransformer.progress import Progress, silent
from ntransformer.sources import hub_names, ollama, store
from ntransformer.sources.store import DEFAULT_MODEL, models_folder, writing_to
from ntransformer.stored import digest

Name = str | os.PathLike[str] | None
Opener = Callable[[Name], ModelFile]

_log = logging.getLogger(__name__)


def resolve(model: Name, progress: Progress = silent, cache: Path | None = None) -> Path:
    """None, the default model, and Hugging Face folders are converted to Q8_0 once, in `cache`.

    An hf: name is downloaded there once. Other paths are left for `open_model` to judge.
    """
    if model is None:
        return _default_model(progress, models_folder(cache))
    if name := on_the_hub(model):
        return _from_hub(*name, progress, models_folder(cache))
    if is_checkpoint(path := local_path(model)):
        return _converted_folder(path, progress, models_folder(cache))
    return path


def on_the_hub(model: Name) -> tuple[str, str] | None:
    """The repository and the quantization, if it is an hf: name."""
    return hub_names.parse(model) if _is_name(model, hub_names.PREFIX) else None


def local_path(model: str | os.PathLike[str]) -> Path:
    """Of any model but one that is `on_the_hub`."""
    if not os.fspath(model):
        raise ModelError("The model's path is empty. Pass a GGUF file.")
    if _is_name(model, ollama.PREFIX):
        return ollama.find_blob(model)
    if _is_name(model, ("http://", "https://", "hf.co/", "huggingface.co/")):
        raise ModelError(
            f"{model:.200} is an address. Write hf:OWNER/REPO[:QUANT], or download the file."
        )
    return user_path(model)


def _is_name(model: Name, prefix: str | tuple[str, ...]) -> TypeGuard[str]:
    """A file that has such a name comes first."""
    is_prefixed = isinstance(model, str) and model.startswith(prefix)
    return is_prefixed and not os.path.lexists(user_path(str(model)))


def is_checkpoint(path: Path) -> bool:
    """Repositories of GGUF files often carry a config.json too."""
    try:
        names = [child.name for child in path.iterdir()]
    except OSError:
        return False
    suffixes = {Path(name).suffix for name in names}
    return ".safetensors" in suffixes or ("config.json" in names and ".gguf" not in suffixes)


def _default_model(progress: Progress, models: Path) -> Path:
    target = store.default_path(models)
    pulled = conversion_of(DEFAULT_MODEL, "q8_0", models)
    if not target.exists() and is_whole(pulled):
        return pulled
    return _cached(target, lambda: _convert_repository(DEFAULT_MODEL, "q8_0", target, progress))


def conversion_of(repo: str, quant: str, models: Path) -> Path:
    """Where it is kept, for a repository that holds only safetensors."""
    name = f"{repo.partition('/')[2]}-{quant.upper() or 'Q8_0'}.gguf"
    return store.repository_folder(repo, models) / name


def type_to_convert(repo: str, quant: str) -> str:
    from ntransformer.formats.convert.converter import TYPES

    if (type := quant.lower() or "q8_0") not in TYPES:
        raise ModelError(
            f"{repo} holds no GGUF, and can be converted only to {', '.join(TYPES)}. "
            f"For {type.upper()}, choose a repository whose name ends in -GGUF."
        )
    return type


def _convert_repository(repo: str, type: str, target: Path, progress: Progress) -> None:
    import shutil

    from ntransformer.formats.convert.converter import convert
    from ntransformer.sources.hub import fetch_safetensors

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
    if found := on_disk(repo, quant, models):
        return found
    from ntransformer.sources.hub import fetch_gguf

    folder = store.repository_folder(repo, models)
    link = store.choice_link(folder, quant)

    def build() -> None:
        store.keep_spelling(repo, folder)
        if (path := fetch_gguf(repo, quant, folder, progress)) is None:
            type, path = type_to_convert(repo, quant), conversion_of(repo, quant, models)
            if not is_whole(path):
                _convert_repository(repo, type, path, progress)
        link.unlink(missing_ok=True)
        link.symlink_to(path.relative_to(folder))

    try:
        _cached(link, build, lambda _: _remembered(folder, quant) is not None)
    except ModelError as error:
        kept = kept_instead(error, repo, quant, models)
        return _converted_folder(kept, progress, models) if kept.is_dir() else kept
    return folder / link.readlink()


def on_disk(repo: str, quant: str, models: Path) -> Path | None:
    """The file that an hf: name means, where that is certain without asking the hub."""
    is_default = repo.lower() == DEFAULT_MODEL.lower() and quant.upper() == "Q8_0"
    if is_default and is_whole(default := store.default_path(models)):
        return default
    if remembered := _remembered(store.repository_folder(repo, models), quant):
        return remembered
    for place in _places(repo, models) if quant else ():
        name = _chosen_in(place, repo, quant)
        if name and not hub_names.may_be_a_head(name, quant) and is_whole(place / name):
            return place / name
    return None


def kept_instead(error: ModelError, repo: str, quant: str, models: Path) -> Path:
    """A file or a checkpoint that may stand in when the hub fails. Raises if there is none."""
    for place in _places(repo, models):
        name = _chosen_in(place, repo, quant)
        if name or (quant.lower() in ("", "q8_0") and is_checkpoint(place)):
            _log.warning("%s Using %s, which was fetched before.", error, place / name)
            return place / name
    raise error


def _remembered(folder: Path, quant: str) -> Path | None:
    link = store.choice_link(folder, quant)
    # Release 0.1.0 could take a draft head for the model.
    if not os.path.islink(link) or hub_names.is_passed_over(str(link.readlink()), quant):  # noqa: PTH114
        return None
    return path if is_whole(path := folder / link.readlink()) else None


def _places(repo: str, models: Path) -> Iterator[Path]:
    """Our folder, then that of the hub's own tools."""
    yield store.repository_folder(repo, models)
    for name, (main, _) in store.hub_snapshots().items():
        if main and name.lower() == repo.lower():
            yield main


def _chosen_in(place: Path, repo: str, quant: str) -> str:
    names = [str(path.relative_to(place)) for path in store.glob(place, "**/*.gguf")]
    with contextlib.suppress(ModelError):
        return next(iter(hub_names.choose_files(repo, quant, names)), "")
    return ""


def conversion_of_folder(folder: Path, models: Path) -> Path:
    """Where it is kept, for as long as the folder stays as it is."""
    try:
        folder = folder.resolve()
        files = [(file.name, file.stat()) for file in sorted(folder.iterdir()) if file.is_file()]
    except OSError as error:
        raise diagnosis.unreadable(folder, error) from error
    state = digest([(name, status.st_size, status.st_mtime_ns) for name, status in files])
    return models / f"{folder.name[:40]}-{digest(str(folder))}-{state}-Q8_0.gguf"


def _converted_folder(folder: Path, progress: Progress, models: Path) -> Path:
    target, folder = conversion_of_folder(folder, models), folder.resolve()

    def build() -> None:
        from ntransformer.formats.convert.converter import convert

        _log.warning("Converting %s to Q8_0, once, as %s", folder, target)
        convert(folder, target, "q8_0", progress, overwrite=True)
        for older in models.glob(f"*-{digest(str(folder))}-*.gguf"):
            if older != target:
                older.unlink(missing_ok=True)

    return _cached(target, build)


def is_whole(path: Path) -> bool:
    try:
        open_model(path)
    except ModelError:
        return False
    return True


def _cached(
    target: Path, build: Callable[[], None], is_built: Callable[[Path], bool] = is_whole
) -> Path:
    if is_built(target):
        return target
    with writing_to(target.parent):
        if not is_built(target):
            build()
    return target
