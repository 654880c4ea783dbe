"""Names a draft for a model that streams without one, and remembers having done so."""

import contextlib
import os
import shlex
from dataclasses import dataclass, replace

from ntransformer.engine.draft_files import AUTO, has_head, is_auto
from ntransformer.engine.draft_gain import (
    WORTH_NAMING,
    Projection,
    draft_to_fetch,
    project,
    streams,
)
from ntransformer.engine.draft_search import drafts_on_disk, nbytes
from ntransformer.formats.gguf.model_file import ModelFile
from ntransformer.options.loading import Options
from ntransformer.planning.plan import Plan
from ntransformer.stored import atomic_write, cache_folder, digest

CACHE_FOLDER = "draft-advice-v1"


@dataclass(frozen=True, slots=True)
class Advice:
    draft: Projection
    on_disk: bool
    flags: str


def advise(model: ModelFile, options: Options, plan: Plan) -> Advice | None:
    """The draft that `--draft-model auto` would take, if it promises a gain."""
    if not _lacks_draft(model, options, plan):
        return None
    drafting = replace(options, spec="auto")
    found = (project(model, drafting, plan, d) for d in drafts_on_disk(model, options.ollama_store))
    draft = next(filter(None, found), None)
    on_disk = draft is not None
    if draft is None and (known := draft_to_fetch(model)):
        draft = project(model, drafting, plan, known)
    if draft is None or draft.gain < WORTH_NAMING:
        return None
    name = AUTO if is_auto(AUTO) else shlex.quote(draft.name)
    return Advice(draft, on_disk, f"--draft-model {name}" + " --spec auto" * (not options.drafts))


def advise_once(model: ModelFile, options: Options, plan: Plan) -> Advice | None:
    """A search that found nothing is not repeated either, until the budget is another."""
    if not _lacks_draft(model, options, plan):
        return None
    which = (str(model.paths[0].resolve()), nbytes(model))
    budget = (options.device, options.vram, options.ram, options.ctx_size, options.parallel)
    said, sought = (cache_folder() / CACHE_FOLDER / digest(key) for key in (which, (which, budget)))
    if any(map(os.path.exists, (said, sought))):
        return None
    advice = advise(model, options, plan)
    # A cache that cannot be written is no reason to stop.
    with contextlib.suppress(OSError), atomic_write(said if advice else sought):
        pass
    return advice


def _lacks_draft(model: ModelFile, options: Options, plan: Plan) -> bool:
    chose = options.draft_model is not None or options.self_spec or options.spec == "off"
    return not chose and streams(plan) and not has_head(model)
