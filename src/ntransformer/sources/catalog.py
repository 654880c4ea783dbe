"""Lists the models that this machine has: ours, and those of Hugging Face, Ollama and LM Studio.

No header is read. Whether a model loads is for the engine to say.
"""

import contextlib
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from ntransformer.errors import ModelError
from ntransformer.formats.gguf.model_file import user_path
from ntransformer.sources import hub_names, ollama, store
from ntransformer.sources.store import glob

LM_STUDIO_HOMES = ("~/.lmstudio", "~/.cache/lm-studio")
LM_STUDIO_POINTER = "~/.lmstudio-home-pointer"

_SHARD = re.compile(r"-\d{5}(-of-\d{5}\.gguf)$")
_PARTIAL = re.compile(r"\.[0-9a-f]{12}\.incomplete$")
_UNFINISHED = "Its download did not finish. `models pull` goes on with it."


class Owner(StrEnum):
    OURS = "ntransformer"
    HUB = "huggingface"
    OLLAMA = "ollama"
    LM_STUDIO = "lmstudio"
    USER = "user"


@dataclass(frozen=True, slots=True)
class Listed:
    name: str
    """As -m takes it. Like any name, one of Ollama's goes through `ollama.with_store` first."""
    path: Path
    """The first shard, or a checkpoint's folder."""
    nbytes: int
    source: Owner
    files: tuple[Path, ...] = ()
    """All that `nbytes` counts."""
    fault: str | None = None
    """Why it cannot load, where that is known without a header."""


def listed(environ: Mapping[str, str] = os.environ) -> list[Listed]:
    """Ours first. A model in shards is one entry."""
    return everywhere(ollama.chosen_store(environ))


def everywhere(ollama_store: str | None) -> list[Listed]:
    """Several of Ollama's names may share a file. Any other file is listed once, as its owner's."""
    mine, others = ours(), [*_in_hub_cache(), *_in_lm_studio()]
    links = [each for each in mine if _is_borrowed(each)]
    found = _distinct([*(each for each in mine if each not in links), *others, *links])
    names = set[str]()
    for index, each in enumerate(found):
        # A name leads to the first model that has it.
        if each.name.lower() in names:
            found[index] = replace(each, name=str(each.path))
        names.add(each.name.lower())
    order = list(Owner)
    return sorted([*found, *_in_ollama(ollama_store)], key=lambda each: order.index(each.source))


def beside(model: Sequence[Path], ollama_store: str | None) -> list[Listed]:
    """The other GGUF models, those in the model's folder included."""
    # The model may lie in a home folder, so its own is not searched to any depth.
    near = [
        each
        for folder in dict.fromkeys((model[0].parent, Path(os.path.realpath(model[0])).parent))
        for pattern in ("*.gguf", "[Mm][Tt][Pp]/*.gguf")
        for each in _models(glob(folder, pattern), Owner.USER)
    ]
    whole = (each for each in everywhere(ollama_store) if not each.fault and each.path.is_file())
    return _distinct([*near, *whole], seen=map(_identity, model))


def ours() -> list[Listed]:
    """With links to files of the hub's cache, and downloads that did not finish."""
    models = store.models_folder()
    found = [
        replace(each, name=store.DEFAULT_NAME) if each.path == store.default_path(models) else each
        for each in _models(glob(models, "*.gguf"), Owner.OURS)
    ]
    found += _conversions_begun(models, store.DEFAULT_NAME)
    for folder in glob(models, "hf/*/*"):
        repo = store.repository_of(folder)
        found += _in_repository(repo, folder, Owner.OURS)
        found += _conversions_begun(folder, hub_names.PREFIX + repo)
    for folder in glob(models, "checkpoints/*/*/[!.]*"):
        found += _checkpoint(str(folder), folder, Owner.OURS)
    return found


def _in_repository(repo: str, folder: Path, owner: Owner) -> list[Listed]:
    paths = glob(folder, "**/*.gguf")
    if owner == Owner.OURS:
        paths += glob(folder, "**/*.gguf.*.incomplete")
    offered = {finished(path).relative_to(folder).as_posix() for path in paths}
    found = []
    for each in _models(paths, owner):
        file = finished(each.path).relative_to(folder).as_posix()
        found.append(replace(each, name=hub_names.name_of(repo, file, offered) or each.name))
    return found


def _conversions_begun(folder: Path, name: str) -> Iterator[Listed]:
    for downloads in glob(folder, "*.download"):
        for each in _checkpoint(name, downloads, Owner.OURS):
            yield replace(each, fault=_UNFINISHED)


def _checkpoint(name: str, folder: Path, owner: Owner) -> Iterator[Listed]:
    sizes = _sizes(glob(folder, "**/*"))
    if sizes:
        yield Listed(name, folder, sum(sizes.values()), owner, tuple(sizes))


def _in_hub_cache() -> Iterator[Listed]:
    """A name leads only to the main branch, so other revisions go by their paths."""
    for repo, (main, snapshots) in store.hub_snapshots().items():
        for snapshot in sorted(snapshots, key=lambda each: each != main):
            is_named = snapshot == main and hub_names.is_name(hub_names.PREFIX + repo)
            if is_named:
                found = _in_repository(repo, snapshot, Owner.HUB)
            else:
                found = _models(glob(snapshot, "**/*.gguf"), Owner.HUB)
            yield from found
            if glob(snapshot, "*.safetensors") and glob(snapshot, "config.json"):
                name = hub_names.PREFIX + repo if is_named and not found else str(snapshot)
                yield from _checkpoint(name, snapshot, Owner.HUB)


def _in_ollama(chosen: str | None) -> Iterator[Listed]:
    for name, manifest, blob in ollama.pulled(chosen):
        if isinstance(blob, ModelError):
            yield Listed(name, manifest, 0, Owner.OLLAMA, fault=str(blob))
        else:
            yield Listed(name, blob, sum(_sizes([blob]).values()), Owner.OLLAMA, (blob,))


def _in_lm_studio() -> Iterator[Listed]:
    homes = [user_path(home) for home in LM_STUDIO_HOMES]
    with contextlib.suppress(OSError, ValueError):
        homes.insert(0, user_path(user_path(LM_STUDIO_POINTER).read_text().strip()))
    folders = [home / "models" for home in homes]
    for home in homes:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            folders.append(
                user_path(json.loads((home / "settings.json").read_bytes())["downloadsFolder"])
            )
    for folder in dict.fromkeys(filter(Path.is_absolute, folders)):
        # PUBLISHER/MODEL/FILE, and no deeper than a folder of shards: the user may choose any.
        paths = (path for depth in range(4) for path in glob(folder, "*/" * depth + "*.gguf"))
        yield from _models(paths, Owner.LM_STUDIO)


def _models(paths: Iterable[Path], owner: Owner) -> list[Listed]:
    """Named by their paths, with the shards of each together."""
    sizes, sets = _sizes(sorted(paths)), dict[str, list[Path]]()
    for path in sizes:
        sets.setdefault(_SHARD.sub(r"\1", str(finished(path))), []).append(path)
    return [
        Listed(
            str(files[0]),
            files[0],
            sum(sizes[file] for file in files),
            owner,
            tuple(files),
            _UNFINISHED if any(finished(file) not in sizes for file in files) else None,
        )
        for files in sets.values()
    ]


def finished(path: Path) -> Path:
    """The name that a file will have once its download ends."""
    return path.with_name(_PARTIAL.sub("", path.name))


def _is_borrowed(model: Listed) -> bool:
    return any(map(os.path.islink, model.files))


def _distinct(models: Iterable[Listed], seen: Iterable[object] = ()) -> list[Listed]:
    known, found = set(seen), []
    for each in models:
        if (identity := _identity(each.path)) not in known:
            known.add(identity)
            found.append(each)
    return found


def _identity(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return path
    return status.st_dev, status.st_ino


def _sizes(paths: Iterable[Path]) -> dict[Path, int]:
    """Of those that are files, or links to files."""
    sizes = {}
    for path in paths:
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := path.stat()).st_mode):
                sizes[path] = status.st_size
    return sizes
