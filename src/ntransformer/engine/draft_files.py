"""Finds the file that is to draft for a model, and checks that it can."""

import os
from dataclasses import replace
from pathlib import Path

from ntransformer.errors import ModelError, UnsupportedError
from ntransformer.formats.gguf.model_file import ModelFile
from ntransformer.models import DRAFT_HEADS, draft_head_tensors, trace
from ntransformer.models.settings import Settings
from ntransformer.models.spec import Spec, read_spec
from ntransformer.options.loading import Options
from ntransformer.program.ops import Program
from ntransformer.sources.resolve import Opener, is_checkpoint
from ntransformer.text.vocabulary import Kind, read_numbers, read_strings

AUTO = "auto"

MOST_PADDING = 0.1
"""Sizes of one family pad their vocabularies differently, by up to this share."""

_SIZES = ("layers", "width", "heads", "kv_heads", "head_size")


def open_draft(target: ModelFile, options: Options, opener: Opener) -> ModelFile | None:
    """A whole model, or the side file with the target's draft head."""
    if options.draft_model is None or not options.drafts:
        return None
    draft = opener(options.draft_model)
    if fault := fault_of(target, draft):
        advice = (
            "Use the mtp- file that was made from this model."
            if is_side_file(draft)
            else "Choose a draft with the same vocabulary."
        )
        raise ModelError(f"{draft.name} cannot draft for {target.name}: {fault}. {advice}")
    return draft


def trace_draft(draft: ModelFile) -> Program:
    try:
        return trace(draft.metadata, draft.tensors)[1]
    except UnsupportedError as error:
        raise UnsupportedError(error.lacks, error.remedy, f"The draft {draft.name}") from None


def is_auto(name: object) -> bool:
    """A model in the current folder that has this name comes first."""
    return name == AUTO and not (os.path.isfile(AUTO) or is_checkpoint(Path(AUTO)))  # noqa: PTH113


def as_found(options: Options, draft: ModelFile | None) -> Options:
    """If `auto` found nothing, the planner must not insist as it does on a draft that is named."""
    return replace(options, draft_model=None) if draft is None else options


def fault_of(target: ModelFile, draft: ModelFile) -> str | None:
    """Why it cannot draft for the target."""
    return (is_side_file(draft) and _mismatch(target, draft)) or _difference(target, draft)


def sizes_agree(ours: int, theirs: int) -> bool:
    """Of two vocabularies."""
    return abs(ours - theirs) <= MOST_PADDING * max(ours, theirs)


def has_head(file: ModelFile) -> bool:
    return bool(draft_head_tensors(_spec(file), file.tensors))


def is_side_file(file: ModelFile) -> bool:
    """It has a draft head and none of the model's layers."""
    names = file.tensors
    return not any(name.startswith("blk.0.") for name in names) and any(
        ".nextn." in name for name in names
    )


def check_is_whole(file: ModelFile) -> None:
    if is_side_file(file):
        raise ModelError(
            f"{file.name} holds only a draft head (MTP), which cannot run alone. "
            "Give the model itself with -m, and this file with --draft-model."
        )


def with_side_file(model: ModelFile, side: ModelFile) -> ModelFile:
    """As more shards. Only the head is taken, and it replaces any that the model has."""
    spec, first = _spec(model), len(model.paths)
    replaced, head = (draft_head_tensors(spec, file.tensors) for file in (model, side))
    tensors = {name: tensor for name, tensor in model.tensors.items() if name not in replaced}
    tensors |= {name: replace(tensor, shard=first + tensor.shard) for name, tensor in head.items()}
    return ModelFile((*model.paths, *side.paths), model.metadata, tensors, model.outline_of)


def _spec(file: ModelFile) -> Spec:
    return read_spec(Settings(file.metadata, str(file.metadata["general.architecture"])))


def _mismatch(target: ModelFile, side: ModelFile) -> str | None:
    ours, theirs = (str(file.metadata.get("general.architecture")) for file in (target, side))
    if ours != theirs:
        return f"it is a draft head for {theirs!r:.40}, and the model is {ours!r:.40}"
    if ours not in DRAFT_HEADS:
        return f"draft heads are supported only for {', '.join(sorted(DRAFT_HEADS))}"
    model, head = _spec(target), _spec(side)
    for size in _SIZES:
        if (one := getattr(model, size)) != (other := getattr(head, size)):
            return f"it is for a model with {size} = {other}, and this one has {one}"
    if not draft_head_tensors(model, side.tensors):
        return f"it lacks blk.{model.layers}.nextn.eh_proj.weight"
    return None


def _difference(target: ModelFile, draft: ModelFile) -> str | None:
    """Control and padding tokens may differ: releases rename them, and a draft only guesses."""
    ours, theirs = (read_strings(file.metadata, "tokens") for file in (target, draft))
    if not sizes_agree(len(ours), len(theirs)):
        return f"its vocabulary has {len(theirs):,} tokens, and the model's {len(ours):,}"
    kinds = [
        read_numbers(file.metadata, "token_type", len(texts))
        for file, texts in ((target, ours), (draft, theirs))
    ]
    for token, (one, other) in enumerate(zip(ours, theirs, strict=False)):
        if one != other and all(each is None or each[token] == Kind.NORMAL for each in kinds):
            return f"its token {token} is {other!r:.30}, and the model's is {one!r:.30}"
    return None
