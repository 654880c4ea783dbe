"""Finds the file that is to draft for a model, and checks that it can."""

from ntransformer.errors import ModelError
from ntransformer.formats.gguf.model_file import ModelFile, open_model
from ntransformer.options.loading import Options
from ntransformer.progress import Progress
from ntransformer.sources.resolve import resolve
from ntransformer.text.vocabulary import Kind, read_numbers, read_strings

MOST_PADDING = 0.1
"""Sizes of one family pad their vocabularies differently, by up to this share."""


def open_draft(target: ModelFile, options: Options, progress: Progress) -> ModelFile | None:
    if options.draft_model is None or options.spec != "auto":
        return None
    draft = open_model(resolve(options.draft_model, progress))
    if fault := _difference(target, draft):
        raise ModelError(
            f"{draft.paths[0].name} cannot draft for {target.paths[0].name}: {fault}. "
            "Choose a draft with the same vocabulary."
        )
    return draft


def _difference(target: ModelFile, draft: ModelFile) -> str | None:
    """Control and padding tokens may differ: releases rename them, and a draft only guesses."""
    ours, theirs = (read_strings(file.metadata, "tokens") for file in (target, draft))
    if abs(len(ours) - len(theirs)) > MOST_PADDING * max(len(ours), len(theirs)):
        return f"its vocabulary has {len(theirs):,} tokens, and the model's {len(ours):,}"
    kinds = [
        read_numbers(file.metadata, "token_type", len(texts))
        for file, texts in ((target, ours), (draft, theirs))
    ]
    for token, (one, other) in enumerate(zip(ours, theirs, strict=False)):
        if one != other and all(each is None or each[token] == Kind.NORMAL for each in kinds):
            return f"its token {token} is {other!r:.30}, and the model's is {one!r:.30}"
    return None
