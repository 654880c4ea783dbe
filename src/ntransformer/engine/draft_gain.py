"""What a draft would gain, projected from a plan without one. Nothing is measured or fetched."""

import logging
import math
from dataclasses import dataclass, replace

from ntransformer.engine.draft_search import Candidate, is_much_smaller, nbytes
from ntransformer.engine.wiring import plan_again
from ntransformer.errors import Error
from ntransformer.formats.gguf.model_file import ModelFile
from ntransformer.options.loading import Options
from ntransformer.planning.plan import Plan
from ntransformer.planning.rounds import best_round

log = logging.getLogger(__name__)

WORTH_NAMING = 1.1
"""The planner keeps a draft that does no harm. Advice, or a download, needs at least this gain."""

UNMEASURED_DISK = 2e9
"""A draft's memory may push weights to a disk that the plan without it had no need to time."""


@dataclass(frozen=True, slots=True)
class Projection:
    name: str
    """As --draft-model would take it."""
    nbytes: int
    tok_s: float
    gain: float


def streams(plan: Plan) -> bool:
    return any(share.tier != plan.placement.device_tier for share in plan.shares())


def draft_to_fetch(model: ModelFile) -> Candidate | None:
    """The family's small model, as an outline."""
    # Only a model that streams needs the table of shapes, which is slow to import.
    from ntransformer.sources.known_drafts import known_draft

    if (known := known_draft(model.metadata)) is None:
        return None
    outline = known.outline()
    return Candidate(known.name, outline) if is_much_smaller(outline, model) else None


def project(model: ModelFile, options: Options, plain: Plan, draft: Candidate) -> Projection | None:
    """None if the draft cannot be run, has no room, or would be left out by the planner."""
    rates = plain.rates
    if rates.disk == math.inf:
        rates = replace(rates, disk=UNMEASURED_DISK)
    options = replace(options, draft_model=draft.name)
    try:
        planned = plan_again(model, options, draft.file, plain.placement.budget, rates)
    except Error as error:
        log.debug("%s is passed over as a draft: %s", draft.name, error)
        return None
    if (best := best_round(planned, options.draft_nodes, options.draft_k)) is None:
        log.debug("%s is passed over as a draft: %s", draft.name, planned.why_no_draft)
        return None
    gain = best.tok_s / plain.predicted_decode_tok_s
    return Projection(draft.name, nbytes(draft.file), best.tok_s, gain)
