"""Whether a draft is worth its memory. Once loaded it keeps that, however badly it guesses."""

from ntransformer.engine.speculation import pass_seconds
from ntransformer.planning.drafts import SelfDraft
from ntransformer.planning.plan import Plan

HARMLESS = 1.02
"""A plain pass may take this much longer for the draft's sake, with no question asked."""

WORTHWHILE = 1.25
"""Otherwise the draft must promise this gain, since the promise is rough."""

DEPTHS = (1, 3, 7)
"""Of the chains of guesses that are tried on paper."""

MODEL_RIGHT, SELF_RIGHT = 0.8, 0.95
"""How often a guess is right, as for SmolLM2."""

USELESS_SHARE = 0.6
"""A model that drafts for itself guesses worse for each group that it lacks, and with this share
of them gone, no better than chance."""


def objection(drafting: Plan, plain: Plan) -> str | None:
    """Why to leave the draft out: even with fair guesses, it would not win its memory back."""
    draft, rates, placement = drafting.draft, drafting.rates, drafting.placement
    if draft is None or drafting.decode.seconds <= HARMLESS * plain.decode.seconds:
        return None
    if isinstance(draft, SelfDraft):
        held = placement.matrix_bytes(placement.ops_in(placement.home)) + draft.nbytes
        flag, step = "--self-spec", held / (rates.vram if placement.on_gpu else rates.cpu)
        lacking = len(draft.dropped) / len(placement.program.groups)
        right = SELF_RIGHT * max(0.0, 1 - lacking / USELESS_SHARE)
    else:
        flag, step, right = "--draft-model", pass_seconds(draft.placement, rates, 1), MODEL_RIGHT
    alone = pass_seconds(plain.placement, rates, 1, plain.offloaded_at(1))
    for depth in DEPTHS:
        rows = 1 + depth
        seconds = depth * step + pass_seconds(placement, rates, rows, drafting.offloaded_at(rows))
        if WORTHWHILE * seconds < alone * sum(right**guess for guess in range(rows)):
            return None
    return (
        f"{flag} is off: its memory would slow the model from {plain.predicted_decode_tok_s:.3g} "
        f"to {drafting.predicted_decode_tok_s:.3g} passes a second, more than its guesses are "
        "likely to win back. Allow more memory, or insist with --draft-nodes."
    )
