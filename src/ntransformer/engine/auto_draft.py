"""`--draft-model auto`: takes a draft from the disk, or fetches one, or says why it has none."""

import logging
from collections.abc import Callable
from dataclasses import replace

from ntransformer.engine.draft_files import has_head, open_draft
from ntransformer.engine.draft_gain import WORTH_NAMING, draft_to_fetch, project, streams
from ntransformer.engine.draft_search import Candidate, drafts_on_disk, nbytes
from ntransformer.errors import BudgetError, Error
from ntransformer.formats.gguf.model_file import ModelFile
from ntransformer.options.loading import Options
from ntransformer.planning.plan import Plan
from ntransformer.sources.resolve import Opener

log = logging.getLogger(__name__)


def choose_draft(
    model: ModelFile, options: Options, planned: Callable[[Options], Plan], opener: Opener
) -> ModelFile | None:
    """`planned` plans the model with no draft, on the machine that is meant."""
    if has_head(model):
        log.warning("--draft-model auto fetches nothing: the model has a draft head of its own.")
        return None
    try:
        plain = planned(replace(options, draft_model=None, spec="auto"))
    except BudgetError:
        # The load itself refuses, and names the budget that would do.
        return None
    wants_model = options.spec != "mtp" and (streams(plain) or bool(options.draft_nodes))
    found = drafts_on_disk(model, options.ollama_store, only_heads=not wants_model)
    for draft in found:
        if project(model, options, plain, draft):
            log.info("--draft-model auto takes %s.", draft.name)
            return draft.file
    if wants_model:
        return _fetched(model, options, plain, found, opener)
    if options.spec != "mtp":
        log.warning("--draft-model auto fetches nothing: the whole model is resident.")
    return None


def _fetched(
    model: ModelFile, options: Options, plain: Plan, passed: list[Candidate], opener: Opener
) -> ModelFile | None:
    if (known := draft_to_fetch(model)) is None:
        _go_without(
            _no_gain(passed[0])
            if passed
            else "None on the disk suits this model, and none is known to fetch. Name a much "
            "smaller model with the same vocabulary."
        )
        return None
    expected = project(model, options, plain, known)
    if expected is None or (expected.gain < WORTH_NAMING and not options.draft_nodes):
        _go_without(_no_gain(known))
        return None
    log.warning("The draft is %s, a download of %.1f GB.", known.name, nbytes(known.file) / 1e9)
    try:
        file = open_draft(model, replace(options, draft_model=known.name), opener)
    except Error as error:
        _go_without(str(error))
        return None
    # The file may differ from its outline, and a draft with no room would stop the load.
    if file is None or project(model, options, plain, Candidate(known.name, file)) is None:
        _go_without(_no_gain(known))
        return None
    return file


def _no_gain(draft: Candidate) -> str:
    return f"{draft.name} has no room in this memory, or is not predicted to pay for it."


def _go_without(cause: str) -> None:
    log.warning("--draft-model auto goes on without a draft. %s", cause)
