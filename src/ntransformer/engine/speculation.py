"""Tells the generation loop what it may speculate with."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from ntransformer.options.loading import Options
from ntransformer.planning.drafts import ModelDraft, SelfDraft
from ntransformer.planning.promotion import without_draft
from ntransformer.program.batch import Batch, StepResult
from ntransformer.speculation.controller import Rent
from ntransformer.speculation.draft_states import Draft
from ntransformer.speculation.speculator import Speculation

if TYPE_CHECKING:
    from ntransformer.runtime.runner import Runner

log = logging.getLogger(__name__)


def speculation_for(runner: "Runner", options: Options) -> Speculation | None:
    if options.spec == "off":
        return None
    plan = runner.plan
    draft: Draft | None = runner.draft
    if isinstance(plan.draft, SelfDraft) and plan.draft.dropped:
        log.warning(
            "--self-spec has no room for %d groups of the model, so it will guess poorly and may "
            "be slower than --spec off. Allow more memory, or use --draft-model.",
            len(plan.draft.dropped),
        )
    if draft is not None and isinstance(plan.draft, ModelDraft):
        sizes = {each.placement.program.table.rows for each in (plan, plan.draft)}
        if len(sizes) > 1:
            draft = cast("Draft", _WithinVocabulary(draft, min(sizes)))
    own, drafts = runner.executor, (runner.draft or runner).executor
    rent = None
    if isinstance(plan.draft, ModelDraft) and not options.draft_nodes:
        rent = Rent(1 - without_draft(plan).seconds(1) / plan.seconds(1), runner.dismiss_draft)
    return Speculation(
        predict=runner.seconds,
        rent=rent,
        draft=draft,
        predict_draft=plan.draft_seconds,
        depth=options.draft_k,
        nodes=options.draft_nodes,
        set_up=lambda: own.set_up_seconds + (drafts is not own) * drafts.set_up_seconds,
    )


class _WithinVocabulary:
    """Keeps from each model the ids that only the other has."""

    def __init__(self, draft: Draft, size: int) -> None:
        self._draft, self._size = draft, size

    def __getattr__(self, name: str) -> Any:
        return getattr(self._draft, name)

    def step(self, batch: Batch) -> StepResult:
        size = self._size
        spans = tuple(
            replace(span, tokens=tuple(min(token, size - 1) for token in span.tokens))
            for span in batch.spans
        )
        draws = tuple(
            replace(draw, penalized=tuple(token for token in draw.penalized if token < size))
            if max(draw.penalized, default=0) >= size
            else draw
            for draw in batch.draws
        )
        result = self._draft.step(replace(batch, spans=spans, draws=draws))
        ranked = [[each for each in best if each[0] < size] for best in result.ranked or ()]
        return replace(result, ranked=ranked)
