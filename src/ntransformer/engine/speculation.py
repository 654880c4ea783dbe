"""Finds a draft model, and tells the generation loop what it may speculate with."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

from ntransformer.options.loading import Options
from ntransformer.planning.cost import Rates, cost
from ntransformer.planning.capacity import DRAFT_ROWS
from ntransformer.planning.drafts import ModelDraft, SelfDraft
from ntransformer.planning.placement import Placement
from ntransformer.program.batch import Batch, StepResult
from ntransformer.program.ops import Group
from ntransformer.speculation.drafter import Draft
from ntransformer.speculation.speculator import Speculation

if TYPE_CHECKING:
    from ntransformer.runtime.runner import Runner

log = logging.getLogger(__name__)


def speculation_for(runner: "Runner", options: Options) -> Speculation | None:
    if options.spec == "off":
        return None
    plan = runner.plan
    if runner.capacity.states:
        return None
    draft: Draft | None = runner.draft
    if isinstance(plan.draft, SelfDraft) and plan.draft.dropped:
        log.warning(
            "--self-spec has no room for %d groups of the model, so it will guess poorly and may "
            "be slower than --spec off. Allow more memory, or use --draft-model.",
            len(plan.draft.dropped),
        )
    predict_draft = None
    if draft is not None and isinstance(plan.draft, ModelDraft):
        predict_draft = _affine(partial(pass_seconds, plan.draft.placement, plan.rates))
        sizes = {each.placement.program.table.rows for each in (plan, plan.draft)}
        if len(sizes) > 1:
            draft = _WithinVocabulary(draft, min(sizes))
    return Speculation(
        predict=cache(
            lambda rows: pass_seconds(plan.placement, plan.rates, rows, plan.offloaded_at(rows))
        ),
        draft=draft,
        predict_draft=predict_draft,
        depth=options.draft_k,
        nodes=options.draft_nodes,
    )


def pass_seconds(
    placement: Placement, rates: Rates, rows: int, assisted: Collection[Group] = ()
) -> float:
    """The planner counts a GPU's bytes only, so its arithmetic is added here, roughly."""
    step = cost(placement, rates, assisted, rows)
    if not placement.on_gpu:
        # The cores serve the reads too, so only about half of the shorter job hides in the longer.
        jobs = step.disk_bytes / rates.disk, step.cpu_bytes / rates.cpu_at(rows)
        return step.seconds + min(jobs) / 2
    reading = (placement.matrix_bytes(list(placement.tiers)) - step.cpu_bytes) / rates.vram
    arithmetic = reading * (0.2 * (rows - 1) if rows <= 8 else 3 + rows / 40)
    return max(step.seconds, min(step.seconds, 2 * reading) + arithmetic)


def _affine(seconds: Callable[[int], float]) -> Callable[[int], float]:
    """A line through one row and a whole chunk, which is cheap enough to ask for every token."""
    one, chunk = seconds(1), seconds(DRAFT_ROWS)
    return lambda rows: one + (chunk - one) * (rows - 1) / (DRAFT_ROWS - 1)


class _WithinVocabulary:
    """Keeps from each model the ids that only the other has."""

    def __init__(self, draft: Draft, size: int) -> None:
        self._draft, self._size = draft, size
        self.capacity, self.shares_kv = draft.capacity, draft.shares_kv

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

    def move_kv(self, moves: Sequence[tuple[int, int]]) -> None:
        self._draft.move_kv(moves)
