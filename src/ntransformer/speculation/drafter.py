"""Grows trees with a draft model, best first, and keeps that model's KV in step."""

import math
from bisect import bisect
from collections.abc import Callable
from collections.abc import Sequence as Listing
from itertools import accumulate, islice
from typing import Protocol

from ntransformer.decoding.scheduler import Scheduler
from ntransformer.decoding.sequence import Sequence
from ntransformer.decoding.tree import Forest, Node, gather
from ntransformer.program.batch import MAX_RANKED, PAGE_SIZE, Batch, Capacity, Span, StepResult
from ntransformer.speculation.confidence import Calibration
from ntransformer.speculation.costs import Costs

WIDTH = 16
"""The most nodes of one sequence that a step of the draft runs."""

SHORT_LAG = 2
"""Tokens that a draft lacks after a round: the one drawn, and a leaf that it never ran."""

_TEMPERATURE = 0.6
"""Softens the draft's scores into confidences."""
_KEPT = 0.8
"""About how much of a node's chance passes to its likeliest children."""


class Draft(Protocol):
    """A cheaper model with the target's context and pages, so that page tables carry over."""

    @property
    def capacity(self) -> Capacity: ...

    @property
    def shares_kv(self) -> bool:
        """It reads the target's cells, and verification overwrites what it writes."""

    def step(self, batch: Batch) -> StepResult: ...

    def move_kv(self, moves: Listing[tuple[int, int]]) -> None: ...


class Drafter:
    def __init__(self, draft: Draft, scheduler: Scheduler, clock: Callable[[], float]) -> None:
        self._draft, self._scheduler, self._clock = draft, scheduler, clock
        self._calibration = Calibration()
        self._costs: dict[int, Costs] = {}
        self._rows = min(draft.capacity.rows, draft.capacity.outputs)
        self.most_sequences = min(self._rows, draft.capacity.sequences)

    def lag(self, sequence: Sequence) -> int:
        """The tokens whose KV the draft lacks. The last always counts, for its output."""
        if self._draft.shares_kv:
            return 1
        drafted, held = self._scheduler.drafted, 0
        for page in sequence.pages:
            held += drafted[page]
            if drafted[page] < PAGE_SIZE:
                break
        return max(1, len(sequence.tokens) - held)

    def catch_up(self, sequences: list[Sequence]) -> None:
        """Reads what was decoded without the draft. One at a time, as they may share pages."""
        rows = self._draft.capacity.rows
        short = SHORT_LAG if len(sequences) == 1 and rows >= SHORT_LAG else 1
        for sequence in sequences:
            if (lag := self.lag(sequence)) <= short:
                continue
            last = len(sequence.tokens) - 1
            for start in range(last + 1 - lag, last, rows):
                tokens = tuple(sequence.tokens[start : min(start + rows, last)])
                self._draft.step(Batch((Span(tokens, start, sequence.pages),)))
                self._mark(sequence.pages, start, start + len(tokens))

    def grow(
        self,
        forest: Forest,
        steps: int,
        prices: list[float],
        rate: float | None,
        deadline: float = math.inf,
    ) -> None:
        """Each step runs the likeliest nodes that have not been run, at any depth.

        `prices` has the chance that a node needs at each rank, and `rate` the tokens that a second
        is worth. With None for that, every step is taken at full width.
        """
        count = len(forest.roots)
        if count not in self._costs:
            self._costs[count] = Costs(count, min(self._rows, WIDTH * count), _step_shape)
        costs = self._costs[count]
        parents = [[-1] for _ in forest.roots]
        spans = [self._unread(sequence) for sequence in forest.sequences]
        nodes, least = forest.roots, 0.0
        for root in nodes:
            root.cell = 0
        for step in range(steps):
            began = self._clock()
            self._run(forest, spans, nodes, least)
            ended = self._clock()
            costs.record(sum(len(span.tokens) for span in spans), ended - began)
            if not step:
                for span in spans:
                    self._mark(span.pages, span.start, span.end)
            if step + 1 == steps or ended > deadline:
                return
            ranking = forest.ranking()
            floor, least = _floor(ranking, prices)
            unrun = (n for n in ranking if n.cell < 0 and n.depth < forest.depths[n.owner])
            frontier = list(islice(unrun, costs.sizes[-1]))
            if rate is not None:
                del frontier[_best_width(frontier, floor, costs, rate) :]
            spans, nodes = self._seat(forest, frontier, parents)
            if not nodes:
                return

    def keep(self, spans: Listing[Span], paths: list[list[tuple[Node, int]]]) -> None:
        """Learns from the tokens drawn along each accepted path, and keeps the path's KV."""
        moves = []
        for span, path in zip(spans, paths, strict=True):
            for node, drawn in path:
                for token, confidence in node.guesses:
                    self._calibration.observe(confidence, token == drawn)
            if not self._draft.shares_kv:
                cells = [node.cell for node, _ in path if node.cell >= 0]
                moves += gather(span, cells)
                self._mark(span.pages, span.start, span.start + len(cells))
        if moves:
            self._draft.move_kv(moves)

    def _unread(self, sequence: Sequence) -> Span:
        start = len(sequence.tokens) - self.lag(sequence)
        return Span(tuple(sequence.tokens[start:]), start, sequence.pages)

    def _seat(
        self, forest: Forest, frontier: list[Node], parents: list[list[int]]
    ) -> tuple[list[Span], list[Node]]:
        """Gives the nodes cells after those of earlier steps, as far as there is room."""
        spans: list[Span] = []
        seated: list[Node] = []
        for owner, (sequence, tree) in enumerate(zip(forest.sequences, parents, strict=True)):
            nodes = [node for node in frontier if node.owner == owner]
            start = sequence.filled + len(tree)
            del nodes[self._scheduler.lend(sequence, start + len(nodes)) - start :]
            for node in nodes:
                assert node.parent is not None
                node.cell = len(tree)
                tree.append(node.parent.cell)
            if nodes:
                tokens = tuple(node.token for node in nodes)
                spans.append(Span(tokens, start, sequence.pages, tuple(tree)))
                seated += nodes
        return spans, seated

    def _run(self, forest: Forest, spans: list[Span], nodes: list[Node], least: float) -> None:
        if nodes is forest.roots:
            outputs = tuple(end - 1 for end in accumulate(len(span.tokens) for span in spans))
        else:
            outputs = tuple(range(len(nodes)))
        draws = tuple(map(forest.draw, nodes))
        ranked = self._draft.step(Batch(tuple(spans), outputs, draws, ranked=MAX_RANKED)).ranked
        assert ranked is not None
        chance_of = self._calibration.chance
        for node, best in zip(nodes, ranked, strict=True):
            node.guesses = _confidences(best)
            if not forest.depths[node.owner]:
                continue
            for token, confidence in node.guesses:
                if (chance := node.chance * chance_of(confidence)) < least:
                    break
                forest.add(node, token, chance)

    def _mark(self, pages: tuple[int, ...], start: int, end: int) -> None:
        drafted = self._scheduler.drafted
        for number in range(start // PAGE_SIZE, -(-end // PAGE_SIZE)):
            cells = min(PAGE_SIZE, end - number * PAGE_SIZE)
            drafted[pages[number]] = max(drafted[pages[number]], cells)


def _step_shape(rows: int) -> float:
    """A hopeful guess at the relative cost of a step, so that wider ones get tried and timed."""
    return 1 + rows / WIDTH


def _confidences(best: list[tuple[int, float]]) -> list[tuple[int, float]]:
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
