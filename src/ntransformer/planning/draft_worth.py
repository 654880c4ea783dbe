"""Whether a draft is worth its memory. Once loaded it keeps that, however badly it guesses."""

from ntransformer.planning.drafts import HeadDraft, SelfDraft
from ntransformer.planning.plan import Plan

HARMLESS = 1.02
"""A plain pass may take this much longer for the draft's sake, with no question asked."""

WORTHWHILE, HEAD_WORTHWHILE = 1.25, 1.05
"""Otherwise the draft must promise this gain, since the promise is rough. A head was trained with
its model, so there is less doubt of its guesses."""

DEPTHS = (1, 3, 7)
"""Of the chains of guesses that are tried on paper."""

MODEL_RIGHT, SELF_RIGHT = 0.8, 0.95
"""How often a guess is right, as for SmolLM2. A head is taken to do as well as a draft model."""

USELESS_SHARE = 0.6
"""A model that drafts for itself guesses worse for each group that it lacks, and with this share
of them gone, no better than chance."""


def objection(drafting: Plan, plain: Plan) -> str | None:
    """Why to leave the draft out: even with fair guesses, it would not win its memory back."""
    draft, alone = drafting.draft, plain.seconds(1)
    if draft is None or drafting.seconds(1) <= HARMLESS * alone:
        return None
    right, gain, insist = MODEL_RIGHT, WORTHWHILE, "--draft-nodes"
    if isinstance(draft, SelfDraft):
        lacking = len(draft.dropped) / len(drafting.placement.program.groups)
        right = SELF_RIGHT * max(0.0, 1 - lacking / USELESS_SHARE)
    elif isinstance(draft, HeadDraft):
        gain, insist = HEAD_WORTHWHILE, "--spec mtp"
    for depth in DEPTHS:
        seconds = depth * drafting.draft_seconds(1) + drafting.seconds(1 + depth)
        if gain * seconds < alone * sum(right**guess for guess in range(1 + depth)):
            return None
    return (
        f"its memory would slow the model from {plain.predicted_decode_tok_s:.3g} to "
        f"{drafting.predicted_decode_tok_s:.3g} passes a second, more than its guesses are "
        f"likely to win back. Allow more memory, or insist with {insist}."
    )
