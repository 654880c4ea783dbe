"""Plans each quantization of a repository on the hub, from its headers alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ntransformer.engine.draft_advice import advise
from ntransformer.engine.draft_gain import streams
from ntransformer.engine.draft_search import nbytes
from ntransformer.engine.loading import Source
from ntransformer.engine.recommendation import Runnable, recommend
from ntransformer.errors import BudgetError, ModelError
from ntransformer.options.loading import Options
from ntransformer.planning.plan import Plan
from ntransformer.planning.rounds import best_round
from ntransformer.progress import Progress
from ntransformer.sources.offers import Offer, Offered
from ntransformer.sources.resolve import Opener


@dataclass(frozen=True, slots=True)
class Row:
    offer: Offer
    nbytes: int
    bits: float | None = None
    """For each weight."""
    plan: Plan | None = None
    drafted_tok_s: float | None = None
    """Projected, with the plan's draft or else the one that would be advised."""
    why_not: str | None = None
    model: object = None
    """Equal for the quantizations of one model, since a repository may hold several."""


@dataclass(frozen=True, slots=True)
class Comparison:
    offered: Offered
    rows: list[Row]
    """The smallest first."""
    recommended: Row | None
    reason: str

    @property
    def shown(self) -> Row | None:
        """What the repository's name alone loads, if that runs."""
        usual = (row for row in self.rows if row.plan and row.offer.name == self.offered.default)
        return next(usual, self.recommended)


def compare(
    offered: Offered,
    options: Options,
    opener: Opener,
    planned: Callable[[Source], Plan],
    progress: Progress,
) -> Comparison:
    rows = []
    for done, offer in enumerate(offered.offers):
        progress("compare", done, len(offered.offers))
        rows.append(_row(offer, options, opener, planned))
    progress("compare", len(rows), len(rows))
    rows.sort(key=lambda row: row.nbytes)
    if not (running := [row for row in rows if row.plan]):
        if len({row.why_not for row in rows}) == 1:
            raise ModelError(rows[0].why_not)
        return Comparison(offered, rows, None, "")
    lead = next((row for row in running if row.offer.name == offered.default), running[-1])
    rivals = {row.offer.quant: row for row in running if row.model == lead.model}
    best, reason = recommend([_runnable(row) for row in rivals.values()])
    if len(rivals) < len(running):
        reason += f" Only {lead.offer.quant} and its like count: the rest are other models."
    return Comparison(offered, rows, rivals[best.quant], reason)


def _row(offer: Offer, options: Options, opener: Opener, planned: Callable[[Source], Plan]) -> Row:
    row = Row(offer, offer.nbytes or 0, why_not=offer.fault)
    if offer.fault:
        return row
    try:
        source = Source(offer.name, opener=opener)
        file, spec = source.file, source.spec
        weights = sum(math.prod(tensor.shape) for tensor in file.tensors.values())
        row = replace(row, nbytes=offer.nbytes or nbytes(file), bits=8 * nbytes(file) / weights)
        plan = planned(source)
    except (ModelError, BudgetError) as error:
        return replace(row, why_not=str(error))
    advice = advise(file, options, plan)
    drafted = advice.draft if advice else best_round(plan, options.draft_nodes, options.draft_k)
    model = (spec.architecture, spec.layers, spec.width)
    return replace(row, plan=plan, drafted_tok_s=drafted.tok_s if drafted else None, model=model)


def _runnable(row: Row) -> Runnable:
    plan = row.plan
    assert plan is not None and row.bits is not None
    speed, placement = plan.predicted_decode_tok_s, plan.placement
    context = placement.capacity.context
    return Runnable(row.offer.quant, row.bits, speed, context, streams(plan), placement.uses_disk)
