"""Drafts with no model: what followed these tokens before may follow them again."""

from ntransformer.decoding.sequence import Sequence
from ntransformer.decoding.tree import Forest, Node
from ntransformer.speculation.confidence import Calibration
from ntransformer.speculation.repeats import LONGEST_MATCH

Matches = list[tuple[int, int]]

_CONFIDENCE = (0.0, 0.15, 0.3, 0.45, 0.55, 0.62, 0.68, 0.72, 0.76, *[0.82] * 7, 0.93)
"""That a match of each length goes on."""
_LEAST_CHANCE = 0.01
_OVERRULED = 0.5
"""Discounts a guess at a node for which a draft model has given its own."""


class Lookup:
    """Learns from every token, speculated or not, so knowing how well it does costs no pass."""

    def __init__(self) -> None:
        self._calibration = Calibration()

    def search(self, sequence: Sequence) -> Matches:
        tokens = sequence.tokens
        if (forecast := sequence.repeats.forecast) is not None:
            end, length, place = forecast
            for ahead in range(min(len(tokens) - end, LONGEST_MATCH)):
                hit = tokens[end + ahead] == tokens[place + ahead]
                self._calibration.observe(_confidence(length + ahead), hit)
                if not hit:
                    break
        return sequence.repeats.matches()

    def promise(self, matches: Matches) -> float:
        """Roughly the tokens that the best match would gain."""
        chance = self._calibration.chance(_confidence(matches[0][0])) if matches else 0.0
        return chance / (1 - chance)

    def graft(self, forest: Forest, root: Node, matches: Matches) -> None:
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
                    elif chance >= _LEAST_CHANCE:
                        child = forest.add(node, token, chance)
                if child is None:
                    break
                grafted.add(child)
                node = child


def _confidence(length: int) -> float:
    return _CONFIDENCE[min(length, LONGEST_MATCH)]
