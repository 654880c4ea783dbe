"""Divides a step's rows among the owners that have places in it."""

from collections.abc import Callable
from functools import partial

from ntransformer.decoding.step import Part
from ntransformer.program.batch import Capacity

Predict = Callable[[int, int, int], float]
"""The planner's seconds for so many rows, at a depth, of so many sequences."""

BRISK_SECONDS = 0.1
"""Nobody minds a step that is this short."""

LEAST_RATE = 0.75
"""Of the rows a second of a full step. On a streamed model, any shorter step falls below it."""

_FEW_ROWS = 16


def flat(rows: int, depth: int, sequences: int) -> float:
    """For a loop that has no plan: every pass costs the same."""
    return 1.0


def share_out(wanted: list[list[Part]], capacity: Capacity, predict: Predict) -> list[Part]:
    """Cuts each owner's parts, youngest first, to an equal share of the outputs and the rows."""
    if len(wanted) < 2 and not capacity.own_rows:
        return wanted[0] if wanted else []
    if not wanted:
        return []
    demands = [sum(part.outputs for part in parts) for parts in wanted]
    for parts, outputs in zip(wanted, equal_shares(demands, capacity.outputs), strict=True):
        for part in parts:
            part.end = min(part.end, part.sequence.wanted + outputs)
            outputs -= part.outputs
    demands = [sum(part.rows for part in parts) for parts in wanted]
    depth = max(parts[0].sequence.state.computed for parts in wanted)

    def seconds(rows: int) -> float:
        return predict(rows, depth, 1)

    total = most_rows(sum(demands), capacity, seconds)
    if len(wanted) > 1:
        total = _step_rows(demands, total, seconds)
    for parts, rows in zip(wanted, equal_shares(demands, total), strict=True):
        for part in parts:
            part.end = min(part.end, part.sequence.state.computed + rows)
            rows -= part.rows
    # Guesses take their rows from the last part, so that is the longest unfinished prompt.
    return sorted(
        (part for parts in wanted for part in parts if part.rows),
        key=lambda part: part.rows if part.end < len(part.sequence.tokens) else 0,
    )


def most_rows(wanted: int, capacity: Capacity, seconds: Callable[[int], float]) -> int:
    """A step borrows memory only if smaller steps would take longer over the same rows.

    Half of the most may be quicker than either, if the CPU can be handed only so many.
    """
    rows, own = min(wanted, capacity.rows), capacity.own_rows
    if not capacity.borrows(rows):
        return own or capacity.rows

    def in_steps_of(size: int) -> float:
        whole, rest = divmod(rows, size)
        return (whole and whole * seconds(size)) + (rest and seconds(rest))

    halvings = range(((capacity.rows - 1) // own).bit_length())
    return min((*(capacity.rows >> n for n in halvings), own), key=in_steps_of)


def prompt_seconds(
    tokens: int, capacity: Capacity, predict: Predict, depth: int = 0, sequences: int = 1
) -> float:
    """Of the steps that read so many in all."""
    done, seconds = 0, 0.0
    while done < tokens:
        each = partial(_at_depth, predict, depth + done // sequences, sequences)
        rows = min(tokens - done, most_rows(tokens - done, capacity, each))
        done, seconds = done + rows, seconds + each(rows)
    return seconds


def _at_depth(predict: Predict, depth: int, sequences: int, rows: int) -> float:
    return predict(rows, depth, sequences)


def equal_shares(demands: list[int], total: int) -> list[int]:
    """What one does not need is divided among the rest."""
    shares = [0] * len(demands)
    for served, index in enumerate(sorted(range(len(demands)), key=demands.__getitem__)):
        shares[index] = min(demands[index], total // (len(demands) - served))
        total -= shares[index]
    return shares


def _step_rows(demands: list[int], most: int, seconds: Callable[[int], float]) -> int:
    """Someone with few rows waits for the whole step, so it is shortened where that is cheap.

    Halving keeps to shapes that the device has met.
    """
    rows, fewest = most, _FEW_ROWS + min(demands) * len(demands)
    full = min(most, sum(demands))
    while rows // 2 >= fewest and seconds(min(rows, full)) > BRISK_SECONDS:
        half = rows // 2
        if half < full and half * seconds(full) < LEAST_RATE * full * seconds(half):
            break
        rows = half
    return rows
