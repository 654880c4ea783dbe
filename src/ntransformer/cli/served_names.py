"""Which files `serve` offers, each judged from its header, and what requests call them."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

import click

from ntransformer.cli import console
from ntransformer.engine.loadable import why_not
from ntransformer.engine.loading import Source
from ntransformer.errors import ModelError
from ntransformer.progress import Progress
from ntransformer.sources import catalog, hub_names, ollama

_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")


@dataclass(slots=True)
class Entry:
    name: str
    path: Path
    spellings: set[str] = field(default_factory=set)
    is_aliased: bool = False


def named(models: Sequence[str | None], aliases: Sequence[str], progress: Progress) -> list[Entry]:
    """For each -m. None is the default model."""
    if aliases and len(aliases) != len(models):
        raise click.UsageError(
            f"Give one --alias for each -m, in the same order: there are {len(aliases)} "
            f"for {len(models)}."
        )
    if len(set(aliases)) < len(aliases) or not all(map(str.strip, aliases)):
        raise click.UsageError("Each --alias must be a name of its own, and not empty.")
    # A slip in a path is found before anything is downloaded.
    order = sorted(dict.fromkeys(models), key=lambda each: str(each).startswith(hub_names.PREFIX))
    found = {model: _judged(model, progress, is_alone=len(order) == 1) for model in order}
    entries: dict[object, Entry] = {}
    for model, alias in zip_longest(models, aliases):
        name, path = found[model]
        entry = Entry(console.repair(alias or name), path, is_aliased=bool(alias))
        entry = entries.setdefault(alias or path.resolve(), entry)
        entry.spellings |= {name, path.name, _as_typed(model or name), *_ollamas(model or name)}
    return list(entries.values())


def with_listed(entries: Sequence[Entry], progress: Progress) -> tuple[list[Entry], int]:
    """Adds what `models` lists. Also gives the number of those that do not load."""
    given, every, left_out = {entry.path.resolve(): entry for entry in entries}, [*entries], 0
    everything = catalog.listed(os.environ)
    for done, listed in enumerate(everything):
        progress("headers", done, len(everything))
        name = console.repair(listed.name)
        file, stem = listed.path.name, _ENDING.sub("", listed.path.name)
        spellings = {name, *_ollamas(name), file, stem}
        if known := given.get(listed.path.resolve()):
            known.spellings |= spellings
        elif listed.fault or why_not(listed.path):
            left_out += 1
        else:
            every.append(Entry(name, listed.path, spellings))
    progress("headers", len(everything), len(everything))
    if not every:
        found = f"none of the {left_out} on this machine loads" if left_out else "there is none"
        raise ModelError(
            f"--all has no model to serve: {found}. See 'ntransformer models', or give -m."
        )
    return every, left_out


def tell_apart(entries: Sequence[Entry]) -> None:
    """Files of one name get as many of their folders as it takes. An alias stays as it is."""
    folders = [[*Path(os.path.abspath(entry.path)).parent.parts[1:]] for entry in entries]  # noqa: PTH100
    while clashes := {name for name, n in Counter(e.name for e in entries).items() if n > 1}:
        clashing = [pair for pair in zip(entries, folders, strict=True) if pair[0].name in clashes]
        movable = [(entry, above) for entry, above in clashing if above and not entry.is_aliased]
        if not movable:
            first, second = (entry.path for entry, _ in clashing[:2])
            raise click.UsageError(f"{first} and {second} have one name. Give each an --alias.")
        for entry, above in movable:
            entry.name = f"{console.repair(above.pop())}/{entry.name}"


def _judged(model: str | None, progress: Progress, *, is_alone: bool) -> tuple[str, Path]:
    try:
        source = Source(model, progress)
        if not is_alone:  # which is loaded at once
            source.check_tokenizer()
    except ModelError as error:
        if is_alone:
            raise
        raise ModelError(f"-m {_as_typed(str(model)):.200}: {error}") from None
    return source.name, source.file.paths[0]


def _as_typed(model: str) -> str:
    """Without the store that `ollama.with_store` adds."""
    return model.partition("@")[0] if model.startswith(ollama.PREFIX) else model


def _ollamas(model: str) -> set[str]:
    """As Ollama's clients write it: with no prefix, and with or without the usual tag."""
    if not model.startswith(ollama.PREFIX):
        return set()
    short = _as_typed(model).removeprefix(ollama.PREFIX).removesuffix(":latest")
    return {short} if ":" in short else {short, f"{short}:latest"}
