"""What the speculator asks of a source of guesses."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from ntransformer.decoding.sequence import Sequence
from ntransformer.program.batch import MAX_RANKED
from ntransformer.speculation.controller import OverheadBudget
from ntransformer.speculation.costs import MarginalCosts
from ntransformer.speculation.tree import Forest

Predict = Callable[[int, int, int], float]
"""The planner's seconds for so many rows, at a depth, of so many sequences."""

MARGIN = 0.05
"""Tokens that a tree must be expected to gain for each sequence."""


class Limits(NamedTuple):
    """How much effort a forest is worth."""

    prices: list[float]
    """The chance that a node needs at each rank."""
    rate: float | None
    """The tokens that a second is worth. With None, every step is taken at full width."""
    deadline: float = math.inf
    children: int = MAX_RANKED
    """The most that a node may have."""
    spine: bool = False
    """The likeliest path is taken for certain, so that it grows by a node at every step."""


class Proposer(Protocol):
    @property
    def budget(self) -> OverheadBudget:
        """Pays for the rounds that were tried for this proposer's sake."""

    def is_promising(self, sequences: list[Sequence], costs: MarginalCosts) -> bool: ...

    def prepare(self, sequences: list[Sequence]) -> None:
        """Work that later rounds gain from too, and that this one is not blamed for."""

    def propose(self, forest: Forest, limits: Limits) -> None: ...

    def accept(self, forest: Forest) -> None:
        """Once the sequences have their new tokens."""
