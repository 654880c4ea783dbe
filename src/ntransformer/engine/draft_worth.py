"""Whether a draft is worth its memory. Once loaded it keeps that, however badly it guesses."""

from ntransformer.decoding.speculation import USUAL_DEPTH, USUAL_TOKENS
from ntransformer.engine.speculation import pass_seconds
from ntransformer.planning.drafts import SelfDraft
from ntransformer.planning.plan import Plan

HARMLESS = 1.02
"""A plain pass may take this much longer for the draft's sake, with no question asked."""

PARTIAL_DRAFT_TOKENS = 1.5
"""What a round gives if the model drafts for itself with groups left out."""


def objection(drafting: Plan, plain: Plan) -> str | None:
    """Why to leave the draft out: even with fair guesses, it would not win its memory back."""
    draft, rates = drafting.draft, drafting.rates
    if draft is None or drafting.decode.seconds <= HARMLESS * plain.decode.seconds:
        return None
    rows, tokens, flag = 1 + USUAL_DEPTH, USUAL_TOKENS, "--draft-model"
    if isinstance(draft, SelfDraft):
        placement, flag = drafting.placement, "--self-spec"
        held = placement.matrix_bytes(placement.ops_in(placement.home)) + draft.nbytes
        step = held / (rates.vram if placement.on_gpu else rates.cpu)
        tokens = PARTIAL_DRAFT_TOKENS if draft.dropped else tokens
    else:
        step = pass_seconds(draft.placement, rates, 1)
    verify = pass_seconds(drafting.placement, rates, rows, drafting.assisted_at(rows))
    alone = pass_seconds(plain.placement, rates, 1, plain.assisted_at(1))
    if verify + USUAL_DEPTH * step < tokens * alone:
        return None
    return (
        f"{flag} is off: its memory would slow a pass from {plain.predicted_decode_tok_s:.3g} to "
        f"{drafting.predicted_decode_tok_s:.3g} a second, more than its guesses are likely to win "
        "back. Allow more memory, or insist with --draft-nodes."
    )
