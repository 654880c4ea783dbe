"""Which of a model's quantizations to take. Bits stand for quality, which is not measured."""

from collections.abc import Sequence
from typing import NamedTuple

ENOUGH_BITS = 4.0
"""For each weight. Below this a model's answers suffer quickly."""

LEAST_BITS, MOST_BITS = 2.5, 9.0
"""Fewer are advised only if nothing else runs. More than Q8_0's buy nothing that shows."""

BRISK = 20.0
"""Tokens a second, from which more bits are worth more than more speed."""

NEARLY = 0.9
WORTH_FEWER_BITS = 2.0
"""Times the speed."""

ENOUGH_CONTEXT = 8192


class Runnable(NamedTuple):
    quant: str
    bits: float
    tok_s: float
    context: int
    streams: bool
    """Its weights are not all in the device's own memory."""
    reads_disk: bool


def recommend(choices: Sequence[Runnable]) -> tuple[Runnable, str]:
    """And the reason, as a sentence."""
    if len(choices) == 1:
        return choices[0], "It is the only one that runs here."
    sound = [each for each in choices if each.bits >= ENOUGH_BITS]
    # Noise in the measured rates must not put one that streams ahead of one that does not.
    base = min(
        sound or [max(choices, key=_bits)], key=lambda q: (q.reads_disk, q.streams, -q.tok_s)
    )

    if base.reads_disk or base.tok_s < BRISK:
        smaller = (each for each in choices if LEAST_BITS <= each.bits < base.bits)
        if quick := [each for each in smaller if each.tok_s >= WORTH_FEWER_BITS * base.tok_s]:
            best = max(quick, key=lambda each: (not each.reads_disk, each.bits))
            return best, (
                f"It is {best.tok_s / base.tok_s:.1f} times as fast as {base.quant}"
                + ", which would stream from the disk" * (base.reads_disk > best.reads_disk)
                + f". With {best.bits:.1f} bits a weight, its answers are worse."
            )
    if not sound:
        return base, f"None with {ENOUGH_BITS:.0f} bits a weight runs here, and it has the most."

    as_good = [
        each
        for each in sound
        if each.bits <= MOST_BITS
        and (each.reads_disk, each.streams) <= (base.reads_disk, base.streams)
        and each.tok_s >= min(BRISK, NEARLY * base.tok_s)
        and each.context >= min(ENOUGH_CONTEXT, base.context)
    ]
    best = max(as_good, key=_bits, default=base)
    if best.tok_s < BRISK:
        return best, (
            f"It has the most bits of those within {1 - NEARLY:.0%} of the best speed that "
            f"{ENOUGH_BITS:.0f} bits a weight or more can give here."
        )
    how = "stay resident" if not best.streams else "stream" if best.reads_disk else "need no disk"
    if best.bits > MOST_BITS - 1 and any(each.bits > best.bits for each in choices):
        return (
            best,
            f"Its weights {how}, it gives over {BRISK:.0f} tok/s, and more bits add little.",
        )
    return best, f"It has the most bits of those that {how} and give over {BRISK:.0f} tok/s."


def _bits(choice: Runnable) -> float:
    return choice.bits
