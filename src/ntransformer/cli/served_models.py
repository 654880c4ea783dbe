"""How `serve` loads each of its models, with the flags that suit it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from ntransformer.cli.served_names import Entry
from ntransformer.engine.core import Engine
from ntransformer.engine.draft_files import fault_of, has_head, is_auto, is_side_file
from ntransformer.engine.loading import Source
from ntransformer.engine.prompts import Prompter
from ntransformer.engine.saved_prompts import prepare_folder
from ntransformer.errors import ModelError
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.options.loading import Options
from ntransformer.progress import Progress
from ntransformer.server.roster import Served
from ntransformer.sources.outlines import Outlines
from ntransformer.sources.resolve import resolve

log = logging.getLogger(__name__)

_REPLACED = {"chat_template": "tokenizer.chat_template", "tokenizer_pre": "tokenizer.ggml.pre"}
"""Flags that replace what a file says, and the key where it does."""


@dataclass(frozen=True, slots=True)
class Recipe:
    options: Options
    loading: Mapping[str, Any]
    """Keywords for `Source.start`."""
    chooses_parallel: bool


class OpenedFile:
    """Made afresh for each load, so a model that is not loaded takes no memory."""

    def __init__(self, path: Path, recipe: Recipe, progress: Progress) -> None:
        self.source, self.options, self._recipe = Source(path, progress), recipe.options, recipe

    def prompter(self) -> Prompter:
        loading = self._recipe.loading
        return self.source.prompter(
            pre=loading["tokenizer_pre"], chat_template=loading["chat_template"]
        )

    def start(self) -> Engine:
        if self._recipe.chooses_parallel:
            self.options = self.source.for_server(self.options)
        return self.source.start(self.options, **self._recipe.loading)


def to_serve(
    entries: Sequence[Entry], recipe: Recipe, progress: Progress, *, has_default: bool
) -> list[Served]:
    """Refuses now what would otherwise fail only when a request came."""
    recipes = [recipe] * len(entries)
    if len(entries) > 1:
        _check_shared(entries, recipe, progress)
        recipes = [replace(recipe, options=each) for each in _drafts(entries, recipe, progress)]
    return [
        Served(
            entry.name,
            partial(OpenedFile, entry.path, own),
            frozenset(entry.spellings),
            is_default=has_default and entry is entries[0],
        )
        for entry, own in zip(entries, recipes, strict=True)
    ]


def _check_shared(entries: Sequence[Entry], recipe: Recipe, progress: Progress) -> None:
    if (reader := recipe.options.reader).address:
        raise click.UsageError(
            f"--io {reader.name} reads one model's copy on a raw drive. Serve that model alone."
        )
    for keyword, key in _REPLACED.items():
        if recipe.loading[keyword] is None:
            continue
        files = ((entry, Outlines().open(entry.path).metadata) for entry in entries)
        kinds = {repr((said["general.architecture"], said.get(key))): e.name for e, said in files}
        if len(kinds) > 1:
            first, second, *_ = kinds.values()
            raise click.UsageError(
                f"--{keyword.replace('_', '-')} would apply to every model, but {first} and "
                f"{second} differ in their architecture or their own {key}. Serve them apart."
            )
    if recipe.loading["chat_template"] is not None:
        OpenedFile(entries[0].path, recipe, progress).prompter().template  # noqa: B018
    elif recipe.loading["tokenizer_pre"] is not None:
        OpenedFile(entries[0].path, recipe, progress).prompter()
    if recipe.loading["prompt_cache"] is not None:
        prepare_folder(recipe.loading["prompt_cache"])


def _drafts(entries: Sequence[Entry], recipe: Recipe, progress: Progress) -> list[Options]:
    """A draft goes to the models that it can draft for, and the others run without it."""
    options = recipe.options
    is_named = options.drafts and options.draft_model and not is_auto(options.draft_model)
    if not is_named and options.spec != "mtp":
        return [options] * len(entries)
    draft = open_model(resolve(options.draft_model, progress)) if is_named else None
    fitted, faults = [], []
    for entry in entries:
        file, own = Outlines().open(entry.path), options
        if draft is not None:
            is_same = entry.path.samefile(draft.paths[0])
            if fault := "it is that model" if is_same else fault_of(file, draft):
                faults.append(f"{draft.paths[0].name} cannot draft for {entry.name}: {fault}.")
            own = replace(options, draft_model=None if fault else draft.paths[0])
        has_own = is_side_file(draft) if draft and own.draft_model else has_head(file)
        if options.spec == "mtp" and not has_own:
            raise click.UsageError(
                f"--spec mtp would apply to every model, but {entry.name} would not draft with a "
                "head. Leave --spec out: a model that has a head then uses it."
            )
        fitted.append(own)
    if len(faults) == len(entries):
        raise ModelError(f"{faults[0]} Nor can it for the others. Choose another --draft-model.")
    if faults:
        more = f", and {len(faults) - 1} more," if faults[1:] else ""
        log.warning("%s That model%s will run without it.", faults[0], more)
    return fitted
