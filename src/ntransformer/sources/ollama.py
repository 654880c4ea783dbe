"""Finds the GGUF file of a model that Ollama has pulled. Its store is only read."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from ntransformer.errors import ModelError
from ntransformer.formats.gguf import diagnosis
from ntransformer.formats.gguf.model_file import user_path

PREFIX = "ollama:"
STORES = (
    "~/.ollama/models",
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama/.ollama/models",
    "/var/lib/ollama",
    "/var/snap/ollama/common/models",
)
"""Of a user, of the service as the installer and the distributions set it up, and of the snap."""

_USUAL = ("registry.ollama.ai", "library")
_NAME = re.compile(r"((?:\w[\w.:-]*/){0,2}\w[\w.-]*)(?::(\w[\w.-]*))?")
_LAYER = "application/vnd.ollama.image."
_MANIFEST_BYTES = 1 << 20

T = TypeVar("T")


def chosen_store(environ: Mapping[str, str]) -> str | None:
    return environ.get("OLLAMA_MODELS") or None


def with_store(model: T, environ: Mapping[str, str]) -> T | str:
    """Writes OLLAMA_MODELS into a name that has no store yet, as ollama:NAME@STORE."""
    store = chosen_store(environ)
    if store and isinstance(model, str) and model.startswith(PREFIX) and "@" not in model:
        return f"{model}@{store}"
    return model


def find_blob(model: str) -> Path:
    name, _, chosen = model.removeprefix(PREFIX).partition("@")
    if not (match := _NAME.fullmatch(name)):
        raise ModelError(f"{model!r:.80} is not a name. Write it like ollama:llama3.1:8b.")
    parts = match[1].split("/")
    wanted = "/".join([*_USUAL[: 3 - len(parts)], *parts, match[2] or "latest"]).lower()
    stores = [user_path(store) for store in ([chosen] if chosen else STORES)]
    known = {}
    for store in stores:
        for key, manifest in _manifests(store).items():
            if key.lower() == wanted:
                return _blob(store, manifest, name)
            known[_short(key)] = store
    if known:
        raise ModelError(
            f"Ollama has no {name}. Run `ollama pull {name}`, or choose from: "
            f"{diagnosis.listed(sorted(known), 8)}."
        )
    raise ModelError(
        f"No Ollama models can be read in {chosen or ' or '.join(STORES[:2])}. Run `ollama pull "
        f"{name}`, join the group ollama, or name the store as in ollama:{name}@FOLDER."
    )


def pulled(chosen: str | None) -> Iterator[tuple[str, Path, Path | ModelError]]:
    """Each model's name and manifest, and its file or why it has none. `chosen` is the store."""
    seen = set()
    for store in map(user_path, [chosen] if chosen else STORES):
        for key, manifest in sorted(_manifests(store).items()):
            name = _short(key)
            if not _NAME.fullmatch(name):
                continue
            try:
                blob: Path | ModelError = _blob(store, manifest, name)
            except ModelError as error:
                blob = error
            yield PREFIX + name + f"@{store}" * (key.lower() in seen), manifest, blob
            seen.add(key.lower())


def _manifests(store: Path) -> dict[str, Path]:
    """By HOST/OWNER/NAME/TAG."""
    folder = store / "manifests"
    try:
        return {os.fspath(path.relative_to(folder)): path for path in folder.glob("*/*/*/*")}
    except OSError:
        return {}


def _short(key: str) -> str:
    name, _, tag = key.rpartition("/")
    return f"{name.removeprefix('/'.join(_USUAL) + '/').removeprefix(_USUAL[0] + '/')}:{tag}"


def _blob(store: Path, manifest: Path, name: str) -> Path:
    again = f"Run `ollama pull {name}` again."
    try:
        with manifest.open("rb") as file:
            layers = json.loads(file.read(_MANIFEST_BYTES))["layers"] or ()
        digests = {layer["mediaType"].removeprefix(_LAYER): layer["digest"] for layer in layers}
    except OSError as error:
        raise diagnosis.unreadable(manifest, error) from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ModelError(f"Ollama's manifest {manifest} is damaged. {again}") from None
    if "adapter" in digests:
        raise ModelError(f"{name} needs a LoRA adapter. Get a GGUF with the adapter merged in.")
    if not (digest := re.fullmatch(r"sha256[:-]([0-9a-f]{64})", str(digests.get("model")))):
        raise ModelError(f"{name} has no GGUF in Ollama's store. Pull one that runs locally.")
    blob = store / "blobs" / f"sha256-{digest[1]}"
    if not os.path.lexists(blob):
        raise ModelError(f"The weights of {name} are missing from {blob.parent}. {again}")
    return blob
