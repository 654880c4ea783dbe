"""Whether a draft is likely to be worth its memory."""

from itertools import islice

from ntransformer.planning.drafts import HeadDraft
from ntransformer.planning.plan import Plan
from ntransformer.planning.rounds import rounds

HARMLESS = 1.02
"""A plain pass may take this much longer for the draft's sake, with no question asked."""

WORTHWHILE, HEAD_WORTHWHILE = 1.25, 1.05
"""Otherwise the draft must promise this gain, since the promise is rough. A head was trained with
its model, so there is less doubt of its guesses."""

HEAD_NODES = 3
"""It was trained to look only a little way ahead, so larger trees are not counted on."""


def objection(drafting: Plan, plain: Plan) -> str | None:
    """Why to leave the draft out: even with fair guesses, it would not win its memory back."""
    draft, alone = drafting.draft, plain.seconds(1)
    if draft is None or drafting.seconds(1) <= HARMLESS * alone:
        return None
    gain, insist, tried = WORTHWHILE, "--draft-nodes", rounds(drafting)
    if isinstance(draft, HeadDraft):
        gain, insist, tried = HEAD_WORTHWHILE, "--spec mtp", islice(tried, HEAD_NODES)
    if any(each.tok_s * alone > gain for each in tried):
        return None
    return (
        f"its memory would slow the model from {plain.predicted_decode_tok_s:.3g} to "
        f"{drafting.predicted_decode_tok_s:.3g} passes a second, more than its guesses are "
        f"likely to win back. Allow more memory, or insist with {insist}."
    )
