"""Removes a model from our cache. No other file is touched, and no link is followed out of it."""

import contextlib
import os
import shlex
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from ntransformer.errors import ModelError, StorageError
from ntransformer.formats.gguf import diagnosis
from ntransformer.formats.gguf.model_file import user_path
from ntransformer.sources import catalog, hub_names, ollama, resolve, store
from ntransformer.sources.catalog import Listed, Owner
from ntransformer.sources.hub_headers import headers_folder
from ntransformer.sources.store import glob


def find_ours(name: str, ollama_store: str | None) -> list[Listed]:
    """What the name means in our cache. Of anyone else's, the error says how to remove it."""
    found = _meant(name, catalog.ours())
    if not found:
        raise _not_ours(name, ollama_store)
    for each in found:
        if not all(map(_is_inside, (each.path, *each.files))):
            raise ModelError(
                f"{each.name} lies outside our cache, behind a link, in "
                f"{each.path.parent.resolve()}. Remove it there yourself."
            )
    return found


def remove(model: Listed) -> int:
    """The bytes freed. With a repository's last model goes all else that we keep for it."""
    models = store.models_folder()
    kind, *parts = model.path.relative_to(models).parts
    repo = "/".join(parts[:2])
    with store.writing_to(models / kind / repo if repo else models):
        freed = delete([model.path] if model.path.is_dir() else model.files)
        if len(parts) > 3:
            with contextlib.suppress(OSError):
                model.path.parent.rmdir()
    if model.path.parent == models and model.name == store.DEFAULT_NAME:
        repo = store.DEFAULT_MODEL.lower()
    if repo and kind != "checkpoints":
        freed += _tidy(repo, models)
    elif repo and not glob(models / kind / repo, "[!.]*"):
        freed += _delete_folder(models / kind / repo)
    return freed


def delete(paths: Iterable[Path]) -> int:
    """The bytes freed. A link is removed, and not what it leads to."""
    freed = 0
    for path in paths:
        try:
            status = path.lstat()
            if stat.S_ISDIR(status.st_mode):
                freed += delete(list(path.iterdir()))
                shutil.rmtree(path)
            else:
                path.unlink()
                freed += status.st_size if stat.S_ISREG(status.st_mode) else 0
        except FileNotFoundError:
            continue
        except OSError as error:
            raise StorageError(
                f"Cannot remove {path}: {error.strerror}. Check its access."
            ) from None
    return freed


def how_to_remove(model: Listed) -> str:
    """Of another's, as words that follow its name."""
    if model.source == Owner.OLLAMA:
        name = model.name.removeprefix(ollama.PREFIX).partition("@")[0]
        return f"is Ollama's. Remove it with `ollama rm {name}`."
    if model.source == Owner.LM_STUDIO:
        return "is LM Studio's. Remove it there, under My Models."
    folder = next(part for part in reversed(model.path.parts) if part.startswith("models--"))
    repo = shlex.quote("model/" + folder.removeprefix("models--").replace("--", "/"))
    return f"is in Hugging Face's own cache. `hf cache rm {repo}` removes its repository."


def owned_elsewhere(path: Path, ollama_store: str | None) -> Listed | None:
    """The model of another program's that has this file."""
    real = os.path.realpath(path)
    for each in catalog.everywhere(ollama_store):
        if each.source != Owner.OURS and real in map(os.path.realpath, (each.path, *each.files)):
            return each
    return None


def _meant(name: str, among: list[Listed]) -> list[Listed]:
    if not (on_hub := resolve.on_the_hub(name)):
        given = _located(user_path(name))
        return [each for each in among if given in map(_located, (each.path, *each.files))]
    repo, quant = on_hub
    plain, models = f"{hub_names.PREFIX}{repo}".lower(), store.models_folder()
    folder = store.repository_folder(repo, models)
    of_repo = [each for each in among if f"{each.name}:".lower().startswith(f"{plain}:")]
    chosen = None
    with contextlib.suppress(OSError):
        chosen = folder / store.choice_link(folder, quant).readlink()
    exact = f"{plain}:{quant.lower()}".rstrip(":")
    if named := [each for each in of_repo if each.name.lower() == exact or each.path == chosen]:
        return named
    if quant:
        return list(_by_file(repo, quant, of_repo, folder))
    if len({each.name for each in of_repo}) > 1:
        names = diagnosis.listed(sorted({each.name for each in of_repo}), 8)
        raise ModelError(f"There are several of {repo}. Name those to remove: {names}.")
    checkpoints = store.checkpoints_folder(repo, models)
    return of_repo or [each for each in among if each.path.parent == checkpoints]


def _by_file(repo: str, quant: str, among: list[Listed], folder: Path) -> Iterator[Listed]:
    files = {
        hub_names.unsharded(catalog.finished(each.path).relative_to(folder).as_posix()): each
        for each in among
        if each.path.is_relative_to(folder)
    }
    with contextlib.suppress(ModelError):
        for file in hub_names.choose_files(repo, quant, files):
            if not hub_names.may_be_a_head(file, quant):
                yield files[file]


def _not_ours(name: str, ollama_store: str | None) -> ModelError:
    path: Path | None
    if on_hub := resolve.on_the_hub(name):
        plain = f"{hub_names.PREFIX}{on_hub[0]}:".lower()
        others = [
            each
            for each in catalog.everywhere(ollama_store)
            if each.source != Owner.OURS and f"{each.name}:".lower().startswith(plain)
        ]
        exact = (each.path for each in others if not on_hub[1] or each.name.lower() == name.lower())
        path = next(exact, None) or resolve.on_disk(*on_hub, store.models_folder())
    elif name.startswith(ollama.PREFIX):
        return ModelError(f"{name} {how_to_remove(Listed(name, Path(), 0, Owner.OLLAMA))}")
    else:
        path = resolve.local_path(name)
    if path is None or not os.path.lexists(path):
        return ModelError(
            f"There is no {name} in our cache. `ntransformer models` lists the names."
        )
    if theirs := owned_elsewhere(path, ollama_store):
        return ModelError(f"{name} {how_to_remove(theirs)}")
    return ModelError(f"{name} is your own, and no model of our cache. Remove it yourself.")


def _tidy(repo: str, models: Path) -> int:
    folder, freed = store.repository_folder(repo, models), 0
    left = catalog.ours()
    if any(each.path.is_relative_to(folder) for each in left):
        dangling = (link for link in glob(folder, ".choice-*") if not link.exists())
        return delete(dangling)
    for place in folder, store.checkpoints_folder(repo, models):
        freed += _delete_folder(place)
    return freed + delete([headers_folder(repo)])


def _delete_folder(folder: Path) -> int:
    """Under its lock, so that a download that has just begun is waited for, and then kept."""
    if not _is_inside(folder / "any") or not folder.is_dir():
        return 0
    with store.writing_to(folder):
        if any(path.exists() for path in glob(folder, "**/*.gguf")):
            return 0
        freed = delete([folder])
    with contextlib.suppress(OSError):
        folder.parent.rmdir()
    return freed


def _located(path: Path) -> Path:
    """With every link resolved but its own."""
    return Path(os.path.realpath(path.parent), path.name)


def _is_inside(path: Path) -> bool:
    return _located(path).is_relative_to(os.path.realpath(store.models_folder()))
