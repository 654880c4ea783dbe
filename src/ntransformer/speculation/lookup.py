"""Drafts with no model: what followed these tokens before may follow them again."""

from weakref import WeakKeyDictionary

from ntransformer.decoding.sequence import Sequence
from ntransformer.speculation.confidence import Calibration
from ntransformer.speculation.controller import OverheadBudget
from ntransformer.speculation.costs import MarginalCosts
from ntransformer.speculation.proposer import MARGIN, Limits
from ntransformer.speculation.repeats import LONGEST_MATCH, Repeats
from ntransformer.speculation.tree import Forest, Node

Matches = list[tuple[int, int]]

_CONFIDENCE = (0.0, 0.15, 0.3, 0.45, 0.55, 0.62, 0.68, 0.72, 0.76, *[0.82] * 7, 0.93)
"""That a match of each length goes on."""
_OVERHEAD = 0.01
"""Of plain decoding's time, what lookup may lose."""
_LEAST_CHANCE = 0.01
_OVERRULED = 0.5
"""Discounts a guess at a node for which a draft has given its own."""


class Lookup:
    """Learns from every token, speculated or not, so knowing how well it does costs no pass."""

    def __init__(self) -> None:
        self.budget = OverheadBudget(_OVERHEAD)
        self._calibration = Calibration()
        self._repeats: WeakKeyDictionary[Sequence, Repeats] = WeakKeyDictionary()

    def is_promising(self, sequences: list[Sequence], costs: MarginalCosts) -> bool:
        promised = sum(self._promise(self._search(sequence)) for sequence in sequences)
        return promised > costs.cheapest + MARGIN * len(sequences)

    def prepare(self, sequences: list[Sequence]) -> None:
        """The index is extended as it is searched."""

    def propose(self, forest: Forest, limits: Limits) -> None:
        for sequence, root in zip(forest.sequences, forest.roots, strict=True):
            self._graft(forest, root, self._search(sequence))

    def accept(self, forest: Forest) -> None:
        """The next search sees the new tokens."""

    def _search(self, sequence: Sequence) -> Matches:
        tokens = sequence.tokens
        if (repeats := self._repeats.get(sequence)) is None:
            repeats = self._repeats[sequence] = Repeats(tokens)
        if (forecast := repeats.forecast) is not None:
            end, length, place = forecast
            for ahead in range(min(len(tokens) - end, LONGEST_MATCH)):
                hit = tokens[end + ahead] == tokens[place + ahead]
                self._calibration.observe(_confidence(length + ahead), hit)
                if not hit:
                    break
        return repeats.matches()

    def _promise(self, matches: Matches) -> float:
        """Roughly the tokens that the best match would gain."""
        chance = self._calibration.chance(_confidence(matches[0][0])) if matches else 0.0
        return chance / (1 - chance)

    def _graft(self, forest: Forest, root: Node, matches: Matches) -> None:
        """Adds each match's continuation to the tree, sharing the nodes that are there."""
        tokens = forest.sequences[root.owner].tokens
        unclaimed: dict[Node, float] = {}
        grafted: set[Node] = set()
        for length, place in matches:
            node = root
            for ahead in range(forest.depths[root.owner]):
                # A continuation that reaches the end of the text runs on into its own guesses.
                token = tokens[place + ahead % (len(tokens) - place)]
                child = forest.children.get((node, token))
                if child not in grafted:
                    left = unclaimed.get(node, _OVERRULED if node.guesses else 1.0)
                    share = left * self._calibration.chance(_confidence(length + ahead))
                    unclaimed[node] = left - share
                    chance = node.chance * share
                    if child is not None:
                        child.chance = max(child.chance, chance)
                    elif chance >= _LEAST_CHANCE and forest.processed(node, [(token, 0.0)]):
                        child = forest.add(node, token, chance)
                if child is None:
                    break
                grafted.add(child)
                node = child


def _confidence(length: int) -> float:
    return _CONFIDENCE[min(length, LONGEST_MATCH)]
