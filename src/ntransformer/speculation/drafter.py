"""Grows trees with a draft, best first: a second model, a draft head, or the model's own part."""

import math
from bisect import bisect
from collections.abc import Callable
from itertools import accumulate, islice

from ntransformer.cache.sequence_cache import SequenceCache
from ntransformer.decoding.sequence import Sequence
from ntransformer.planning.rounds import WIDTH
from ntransformer.program.batch import MAX_RANKED, Batch, Span
from ntransformer.speculation.confidence import Calibration
from ntransformer.speculation.controller import HORIZON, OverheadBudget
from ntransformer.speculation.costs import Costs, MarginalCosts, doublings
from ntransformer.speculation.draft_states import Draft, OwnStates, SharedStates
from ntransformer.speculation.proposer import Limits, Predict
from ntransformer.speculation.tree import Forest, Node, Ranked

_OVERHEAD = 0.0225
"""Of plain decoding's time, what a draft may lose."""
_SET_UP_RESERVE = 0.5
"""Seconds: enough for a large model to meet every size of tree that is likely to pay."""
_READING_SHARE = 0.0125
"""The share that it may spend on reading the text, with nothing to show that it will pay."""
_USUAL_DEPTH, _USUAL_TOKENS = 3, 3.0
"""A fair draft's short chain, and the tokens that a round then gives."""
_SURE_TIME = 0.6
"""If that round would cut the time to less than this share, the difference may go on reading."""

_TEMPERATURE = 0.6
"""Softens the draft's scores into confidences."""
_RIVALS = 3
"""Ranked beyond the children, since a confidence is judged against the runners-up."""
_KEPT = 0.8
"""About how much of a node's chance passes to its likeliest children."""


class Drafter:
    def __init__(
        self,
        draft: Draft,
        cache: SequenceCache,
        predict: Predict,
        predict_draft: Predict | None,
        clock: Callable[[], float],
    ) -> None:
        self.budget = OverheadBudget(_OVERHEAD, _SET_UP_RESERVE)
        self._draft, self._clock = draft, clock
        self._predict, self._predict_draft = predict, predict_draft
        context = cache.capacity.context
        self._states = SharedStates(cache) if draft.shares_state else OwnStates(draft, context)
        self._calibration = Calibration()
        self._costs: dict[int, Costs] = {}
        self._rows = min(draft.capacity.rows, draft.capacity.outputs)
        self._most_sequences = min(self._rows, draft.capacity.sequences)

    def is_promising(self, sequences: list[Sequence], costs: MarginalCosts) -> bool:
        plain = costs.plain_seconds
        return (
            len(sequences) <= self._most_sequences
            and bool(costs.within(self.budget.allowed_loss(plain)))
            and self._unfunded_reading(sequences) * plain <= self.budget.gains
        )

    def prepare(self, sequences: list[Sequence]) -> None:
        self._states.catch_up(sequences[: self._most_sequences])

    def propose(self, forest: Forest, limits: Limits) -> None:
        """Each step runs the likeliest nodes that have not been run, at any depth."""
        every = map(self._states.of, forest.sequences[: self._most_sequences])
        held = {root: each for root, each in zip(forest.roots, every, strict=False) if each.is_held}
        if not held:
            return
        nodes, states, count, least = list(held), list(held.values()), len(held), 0.0
        if count not in self._costs:
            self._costs[count] = Costs(
                doublings(count, min(self._rows, WIDTH * count)), _step_shape
            )
        costs, spans = self._costs[count], self._states.start(states)
        outputs = tuple(end - 1 for end in accumulate(len(span.tokens) for span in spans))
        for root in nodes:
            root.number = self._states.root
        filtered = any(each.request.processors for each in forest.sequences)
        ranked = MAX_RANKED if filtered else min(MAX_RANKED, limits.children + _RIVALS)
        for step in range(steps := max(forest.depths)):
            began = self._clock()
            batch = Batch(tuple(spans), outputs, tuple(map(forest.draw, nodes)), ranked)
            for node, best in zip(nodes, self._draft.step(batch).ranked or (), strict=True):
                self._extend(forest, node, best, least, limits)
            ended = self._clock()
            costs.record(batch.rows, ended - began)
            if not step:
                self._states.started(states)
            if step + 1 == steps or ended > limits.deadline:
                return
            ranking = forest.ranking()
            floor, least = _floor(ranking, limits.prices)
            unrun = (n for n in ranking if n.number is None and n.depth < forest.depths[n.owner])
            frontier = list(islice(unrun, costs.sizes[-1]))
            if limits.rate is not None:
                del frontier[_best_width(frontier, floor, costs, limits.rate) :]
            spans, nodes = self._branch(forest, frontier)
            outputs = tuple(range(len(nodes)))
            if not nodes:
                return

    def accept(self, forest: Forest) -> None:
        """Learns from the tokens drawn along each path, and keeps the state of those it has run."""
        paths = []
        for sequence, root in zip(forest.sequences, forest.roots, strict=True):
            outcome = list(forest.outcome(root))
            for node, drawn in outcome:
                for token, confidence in node.guesses:
                    self._calibration.observe(confidence, token == drawn)
            if numbers := [node.number for node, _ in outcome[1:] if node.number is not None]:
                paths.append((self._states.of(sequence), numbers))
        self._states.keep(paths)

    def _unfunded_reading(self, sequences: list[Sequence]) -> float:
        """In plain passes: what the text so far costs the draft, beyond what it is sure to save."""
        if (step := self._predict_draft) is None or not (unread := self._states.unread(sequences)):
            return 0.0
        count = len(sequences)
        depth = sum(len(each.tokens) for each in sequences) // count
        plain = self._predict(count, depth, count)
        usual = self._predict(count * (1 + _USUAL_DEPTH), depth, count)
        usual += _USUAL_DEPTH * step(count, depth, count)
        share = _READING_SHARE + max(0.0, _SURE_TIME - usual / _USUAL_TOKENS / plain)
        left = max(each.max_length - len(each.tokens) for each in sequences)
        rows = min(unread, self._draft.capacity.rows)
        return step(rows, depth // 2, 1) * unread / rows / plain - share * min(left, 2 * HORIZON)

    def _branch(self, forest: Forest, frontier: list[Node]) -> tuple[list[Span], list[Node]]:
        """Adds the nodes to the draft's trees, as far as there is room."""
        spans: list[Span] = []
        added: list[Node] = []
        cache = self._states.cache
        for owner in sorted({node.owner for node in frontier}):
            state = self._states.of(forest.sequences[owner])
            nodes = [node for node in frontier if node.owner == owner]
            del nodes[cache.reserve_lookahead(state, len(nodes)) :]
            parents = []
            for number, node in enumerate(nodes, len(state.tree)):
                assert node.parent is not None and node.parent.number is not None
                node.number = number
                parents.append(node.parent.number)
            if nodes:
                spans.append(cache.branch(state, [node.token for node in nodes], parents))
                added += nodes
        return spans, added

    def _extend(
        self, forest: Forest, node: Node, best: Ranked, least: float, limits: Limits
    ) -> None:
        node.guesses = _confidences(forest.processed(node, best))
        if forest.depths[node.owner]:
            for rank, (token, confidence) in enumerate(node.guesses[: limits.children]):
                sure = limits.spine and not rank and node.chance == 1
                chance = 1.0 if sure else node.chance * self._calibration.chance(confidence)
                if chance < least:
                    break
                forest.add(node, token, chance)


def _step_shape(rows: int) -> float:
    """A hopeful guess at the relative cost of a step, so that wider ones get tried and timed."""
    return 1 + rows / WIDTH


def _confidences(best: Ranked) -> list[tuple[int, float]]:
    weights = [math.exp((score - best[0][1]) / _TEMPERATURE) for _, score in best]
    total = sum(weights)
    return [(token, weight / total) for (token, _), weight in zip(best, weights, strict=True)]


def _floor(ranking: list[Node], prices: list[float]) -> tuple[float, float]:
    """The chance that a new node must beat to enter the final tree, and to be kept at all.

    Nodes a little under their price are kept, to fill a size of tree that is paid for anyway.
    """
    ranks = range(min(len(ranking), len(prices)))
    paying = bisect(ranks, False, key=lambda rank: ranking[rank].chance < prices[rank])
    if paying < len(prices):
        return prices[paying], prices[paying] / 2
    return ranking[paying - 1].chance, ranking[paying - 1].chance


def _best_width(frontier: list[Node], floor: float, costs: Costs, rate: float) -> int:
    """The width whose children would gain most beyond the step's cost, or 0."""
    gains = [0.0, *accumulate(max(0.0, node.chance * _KEPT - floor) for node in frontier)]
    best, most = 0, 0.0
    for width, seconds in zip(costs.sizes, costs.seconds(), strict=True):
        if width > len(frontier) and best:
            break
        if (gain := gains[min(width, len(frontier))] - seconds * rate) > most:
            best, most = width, gain
    return best
