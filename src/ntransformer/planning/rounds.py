"""What rounds of speculation would cost and give, by the size of their trees.

The seconds come from the cost model. The tokens rest on an assumption about the draft, so the
speeds here are projections.
"""

import heapq
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from ntransformer.planning.drafts import SelfDraft
from ntransformer.planning.plan import Plan

DEPTH = 24
"""Of a tree, unless another limit is given."""

WIDTH = 16
"""The most nodes of one sequence that a step of the draft runs."""

MOST_NODES = 256
"""With a draft model or a self-draft, one batch holds a tree of this many nodes and its root."""

MODEL_RIGHT, SELF_RIGHT = 0.8, 0.95
"""How often a first guess is right, as for SmolLM2. A head is taken to do as well as a model."""

RIVAL_RIGHT = 0.4
"""How often a further guess is right when those before it were not."""

USELESS_SHARE = 0.6
"""A model that drafts for itself guesses worse for each group that it lacks, and with this share
of them gone, no better than chance."""

_EVERY_SIZE_TO, _SIZES_IN_A_DOUBLING = 16, 8


class Round(NamedTuple):
    nodes: int
    steps: int
    """Of the draft."""
    seconds: float
    tokens: float

    @property
    def tok_s(self) -> float:
        return self.tokens / self.seconds


class _Tree(NamedTuple):
    tokens: float
    depth: int
    parents: int
    """The nodes that the draft has to run."""


def rounds(plan: Plan, depth: int | None = None) -> Iterator[Round]:
    """From the smallest tree up to the largest that the plan has room for."""
    capacity = plan.placement.capacity
    rows = min(capacity.rows, capacity.outputs, capacity.journal or capacity.rows, MOST_NODES + 1)
    for count in range(2, rows + 1):
        unit = (1 << count.bit_length() - 1) // _SIZES_IN_A_DOUBLING
        if count <= _EVERY_SIZE_TO or count % unit == 0:
            yield round_of(plan, count - 1, depth)


def best_round(plan: Plan, nodes: int | None = None, depth: int | None = None) -> Round | None:
    """The quickest of one sequence, unless a size is insisted on. None if there is no draft."""
    if plan.draft is None:
        return None
    if nodes and depth:
        seconds = full_round_seconds(plan, nodes, depth)
        return round_of(plan, nodes, depth)._replace(steps=depth, seconds=seconds)
    if nodes:
        return round_of(plan, nodes)
    return max(rounds(plan, depth), key=lambda each: each.tok_s, default=None)


def round_of(plan: Plan, nodes: int, depth: int | None = None) -> Round:
    """With the likeliest tree of that size."""
    trees = _best_trees(_right(plan), depth or DEPTH, max(nodes, MOST_NODES))
    tree = trees[min(nodes, len(trees)) - 1]
    steps = max(tree.depth, -(-tree.parents // WIDTH))
    drafting = steps * plan.draft_seconds(-(-tree.parents // steps))
    return Round(nodes, steps, _seconds(plan, drafting, 1 + nodes), tree.tokens)


def full_round_seconds(
    plan: Plan, nodes: int, steps: int, depth: int = 0, sequences: int = 1
) -> float:
    """If the draft takes all of those steps: for a chain, or else at their full width."""
    width = 1 if nodes <= steps else WIDTH
    first, later = (plan.draft_seconds(n * sequences, depth, sequences) for n in (1, width))
    return _seconds(plan, first + (steps - 1) * later, sequences * (1 + nodes), depth, sequences)


def _seconds(plan: Plan, drafting: float, rows: int, depth: int = 0, sequences: int = 1) -> float:
    cost = plan.cost(rows, depth, sequences)
    return cost.seconds + max(0.0, drafting - cost.slack)


def _right(plan: Plan) -> float:
    if not isinstance(plan.draft, SelfDraft):
        return MODEL_RIGHT
    lacking = len(plan.draft.dropped) / len(plan.placement.program.groups)
    return SELF_RIGHT * max(0.0, 1 - lacking / USELESS_SHARE)


@cache
def _best_trees(right: float, deepest: int, most: int) -> tuple[_Tree, ...]:
    """Of one node, of two, and so on. Each is the one before it, with the likeliest node left."""
    tree, trees = _Tree(1.0, 0, 0), list[_Tree]()
    # Minus its chance, its depth, its rank, and the chance that its parent alone is right.
    frontier = [(-right, 1, 0, 1 - right)]
    while frontier and len(trees) < most:
        negated, depth, rank, left = heapq.heappop(frontier)
        tree = _Tree(tree.tokens - negated, max(tree.depth, depth), tree.parents + (not rank))
        trees.append(tree)
        if depth < deepest:
            heapq.heappush(frontier, (negated * right, depth + 1, 0, -negated * (1 - right)))
        if rank + 1 < WIDTH:
            rival = min(right, RIVAL_RIGHT)
            heapq.heappush(frontier, (-left * rival, depth, rank + 1, left * (1 - rival)))
    return tuple(trees)
