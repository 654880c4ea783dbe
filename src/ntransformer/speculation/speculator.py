"""Fills the spare rows of a pass with guesses, as many as are likely to pay.

Every token still comes from the model's own logits and the draw that plain decoding would make,
so a guess changes the speed, and on a GPU the rounding.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter

from ntransformer.cache.sequence_cache import SequenceCache
from ntransformer.decoding.sequence import Sequence, Update
from ntransformer.decoding.step import Part, spare_rows
from ntransformer.planning.rounds import DEPTH, WIDTH
from ntransformer.speculation.controller import HORIZON, OverheadBudget, PassTimer, Rent
from ntransformer.speculation.costs import MarginalCosts, doublings
from ntransformer.speculation.draft_states import Draft
from ntransformer.speculation.drafter import Drafter
from ntransformer.speculation.lookup import Lookup
from ntransformer.speculation.proposer import MARGIN, Limits, Predict, Proposer
from ntransformer.speculation.tree import Forest, Node

MOST_ROWS = 256

_MOST_SET_UP = 0.25
"""Of a pass that is timed. Streaming goes on during set-up, so what is left may be too little."""
_DEAR_SET_UP = 2.0
"""Passes. Where a new shape takes more, no tree is verified until a guess has come true."""
_DEPTH_UNIT, _BAND = 2048, 1.25
"""Passes are timed apart once their depths are predicted to make them differ by this factor."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Speculation:
    predict: Predict
    """Of a pass. It decides which sizes of tree there are, and prices them until they are timed."""
    draft: Draft | None = None
    predict_draft: Predict | None = None
    rent: Rent | None = None
    """Of the draft, if it can give its memory back."""
    lookup: bool = True
    depth: int | None = None
    nodes: int | None = None
    """For each sequence. Given this, every pass verifies a tree, whether that pays or not."""
    exhaustive: bool = False
    """With `nodes`, grows each tree to full depth and width, to time the dearest round. With no
    more nodes than depth, it is a chain."""
    clock: Callable[[], float] = perf_counter
    set_up: Callable[[], float] = float
    """A running count of the seconds that the model and its draft have spent on new shapes."""

    def __call__(self, cache: SequenceCache) -> "Speculator":
        return Speculator(self, cache)


@dataclass(slots=True)
class _Round:
    parts: list[Part]
    """Those that are decoding."""
    began: float
    set_up: float
    """The running count, as far as it has been accounted for."""
    proposed: float = 0.0
    timer: PassTimer | None = None
    """None if the pass has a prompt in it too, whose time would hide that of the guesses."""
    row_seconds: float = 0.0
    """What a guess is predicted to add to such a pass."""
    plain_seconds: float = 0.0
    payer: OverheadBudget | None = None
    forest: Forest | None = None
    proposers: list[Proposer] = field(default_factory=list)


class Speculator:
    """The first proposer that is solvent and promising pays for a round, and the rest join in."""

    def __init__(self, settings: Speculation, cache: SequenceCache) -> None:
        self._settings, self._cache = settings, cache
        self._clock: Callable[[], float] = lambda: settings.clock() - settings.set_up()
        self._rows = min(cache.capacity.rows, cache.capacity.outputs, cache.tree_rows)
        self._depth = settings.depth or DEPTH
        self._proposers: list[Proposer] = []
        if (draft := settings.draft) is not None:
            predictions = settings.predict, settings.predict_draft
            self._proposers.append(Drafter(draft, cache, *predictions, self._clock))
        if settings.lookup:
            self._proposers.append(Lookup())
        self._timers: dict[tuple[int, int], PassTimer] = {}
        self._round: _Round | None = None
        self._rent = settings.rent
        self._last_payer: OverheadBudget | None = None
        self._set_up_is_dear = False
        self._proven: set[OverheadBudget] = set()

    def propose(self, parts: list[Part]) -> None:
        self._round = None
        if (rent := self._rent) is not None and rent.is_unpaid:
            self._rent, self._timers = None, {}
            del self._proposers[0]
            rent.give_back()
        decoding = [part for part in parts if part.sequence.is_decoding]
        count = len(decoding)
        room = self._rows - count
        if 0 < count < len(parts):
            room = min(room, spare_rows(parts, self._cache.capacity))
        if not 0 < count <= room:
            return
        round = _Round(decoding, self._clock(), self._settings.set_up())
        sequences = [part.sequence for part in decoding]
        if self._settings.nodes is not None:
            size = self._grow_to(round, sequences, min(self._settings.nodes * count, room))
        else:
            if count == len(parts):
                costs = self._timed_costs(round, sequences)
            else:
                costs = self._predicted_costs(round, sequences, parts, room)
            size = 0 if costs is None else self._grow_while_it_pays(round, sequences, costs)
        if round.forest is not None:
            self._attach(round, round.forest, size)
        if (set_up := self._new_set_up(round)) and round.payer is not None:
            round.payer.set_up(set_up)
        round.proposed = self._clock()
        self._round = round

    def accept(self, updates: list[Update]) -> None:
        if (round := self._round) is None:
            return
        self._round = None
        count = rows = tokens = len(round.parts)
        if round.forest is not None:
            for proposer in round.proposers:
                proposer.accept(round.forest)
            if round.payer is not None and round.forest.was_right():
                self._proven.add(round.payer)
            guessed = {part.sequence: part.rows for part in round.parts if part.tree}
            rows += sum(guessed.values()) - len(guessed)
            for update in (each for each in updates if each.sequence in guessed):
                tokens += len(update.tokens) + (update.finish_reason == "stop") - 1
            for part in round.parts:
                part.sequence.stats.draft_seconds += round.proposed - round.began
        if round.timer is not None:
            pass_seconds = self._time(round, round.timer, rows, tokens)
        else:
            pass_seconds = round.plain_seconds + round.row_seconds * (rows - count)
        if round.plain_seconds:
            self._charge(round, pass_seconds, tokens / count, rows > count)

    def _new_set_up(self, round: _Round) -> float:
        before, round.set_up = round.set_up, self._settings.set_up()
        return round.set_up - before

    def _time(self, round: _Round, timer: PassTimer, rows: int, tokens: int) -> float:
        """Of the pass, without its set-up."""
        seconds, set_up = self._clock() - round.proposed, self._new_set_up(round)
        if set_up and round.payer is not None and rows > len(round.parts):
            round.payer.set_up(set_up)
        if set_up <= _MOST_SET_UP * seconds:
            timer.record(rows, seconds, tokens, round.proposed - round.began + seconds)
            return seconds
        self._set_up_is_dear |= set_up > _DEAR_SET_UP * seconds
        return max(seconds, round.plain_seconds)

    def _timer_key(self, count: int, depth: int) -> tuple[int, int]:
        if depth < _DEPTH_UNIT:
            return count, 0
        predict = self._settings.predict
        deep = predict(count, depth // _DEPTH_UNIT * _DEPTH_UNIT, count)
        return count, int(math.log(deep / predict(count, 0, count), _BAND))

    def _charge(self, round: _Round, pass_seconds: float, tokens: float, verified: bool) -> None:
        plain, drafting = round.plain_seconds, round.proposed - round.began
        gain = (plain * tokens - pass_seconds if verified else 0) - drafting
        if round.payer is not None:
            round.payer.settle(gain, plain)
        if self._rent is not None and round.timer is not None and len(round.parts) == 1:
            self._rent.charge(tokens, plain, gain * (round.payer is self._proposers[0].budget))
        if self._last_payer is not None and not verified:
            # Going back to a plain pass may restart the prefetch, which is the tree's doing.
            self._last_payer.settle(plain - pass_seconds, plain)
        self._last_payer = round.payer if verified else None
        for proposer in self._proposers:
            proposer.budget.earn(drafting + pass_seconds, plain)

    def _timed_costs(self, round: _Round, sequences: list[Sequence]) -> MarginalCosts | None:
        count, depth = len(sequences), _mean_length(sequences)
        if (key := self._timer_key(count, depth)) not in self._timers:
            most, predict = min(self._rows, max(MOST_ROWS, 2 * count)), self._settings.predict
            self._timers[key] = PassTimer(count, most, lambda rows: predict(rows, depth, count))
        round.timer = self._timers[key]
        return round.timer.prices()

    def _predicted_costs(
        self, round: _Round, sequences: list[Sequence], parts: list[Part], room: int
    ) -> MarginalCosts:
        """Beside a prompt, a guess costs one more row of prefill and may save a later pass."""
        count, depth, predict = len(sequences), _mean_length(sequences), self._settings.predict
        sizes = doublings(count, min(count + room, max(MOST_ROWS, 2 * count)))
        rows, more = sum(part.rows for part in parts), sizes[-1] - count
        predicted = predict(count, depth, count)
        timer = self._timers.get(self._timer_key(count, depth))
        plain = (timer.plain_seconds if timer else None) or predicted
        added = predict(rows + more, depth, len(parts)) - predict(rows, depth, len(parts))
        round.row_seconds = max(0.0, added) / more * plain / predicted
        seconds = [plain + round.row_seconds * (size - count) for size in sizes]
        return MarginalCosts(sizes, seconds, seconds, count / plain)

    def _grow_while_it_pays(
        self, round: _Round, sequences: list[Sequence], costs: MarginalCosts
    ) -> int:
        plain = round.plain_seconds = costs.plain_seconds
        left = max(each.max_length - len(each.tokens) for each in sequences)
        for index, proposer in enumerate(self._proposers):
            if left > 1 and proposer.budget.solvent(min(left, HORIZON) * plain):
                payer = round.payer = proposer.budget
                if proposer.is_promising(sequences, costs):
                    round.proposers = self._proposers[index:]
                    break
        else:
            # The last that was asked pays for the asking.
            return 0
        allowed, began = payer.allowed_loss(plain), round.began
        for proposer in round.proposers:
            proposer.prepare(sequences)
        round.began = self._clock()
        payer.invest(preparing := round.began - began + self._new_set_up(round))
        for sequence in sequences:
            sequence.stats.draft_seconds += preparing
        limits = Limits(costs.by_rank(allowed), costs.rate, round.began + allowed.likely)
        chances = [node.chance for node in self._grow(round, sequences, limits).ranking()]
        if self._set_up_is_dear and payer not in self._proven:
            return 0
        allowed = payer.allowed_loss(plain, self._clock() - round.began)
        return costs.best_size(chances, MARGIN * len(sequences), allowed)

    def _grow_to(self, round: _Round, sequences: list[Sequence], size: int) -> int:
        if any(map(self._deepest, sequences)):
            round.proposers, limits = self._proposers, Limits([0.0] * size, 0.0, children=size)
            if self._settings.exhaustive:
                levels = len(sequences) * self._depth
                children = 1 if size <= levels else WIDTH
                limits = Limits(
                    [0.0] * max(size, WIDTH * levels), None, children=children, spine=True
                )
            for proposer in round.proposers:
                proposer.prepare(sequences)
            self._grow(round, sequences, limits)
        return size

    def _grow(self, round: _Round, sequences: list[Sequence], limits: Limits) -> Forest:
        forest = round.forest = Forest(sequences, list(map(self._deepest, sequences)))
        for proposer in round.proposers:
            proposer.propose(forest, limits)
        return forest

    def _deepest(self, sequence: Sequence) -> int:
        if self._settings.exhaustive:
            return self._depth
        return min(self._depth, sequence.max_length - len(sequence.tokens) - 1)

    def _attach(self, round: _Round, forest: Forest, size: int) -> None:
        """Gives each part its share of the best `size` nodes, as far as the cache has room."""
        chosen: list[list[Node]] = [[] for _ in forest.roots]
        best = forest.ranking()[:size]
        for node in best:
            chosen[node.owner].append(node)
        wanted = list(map(len, chosen))
        if round.timer is not None and best:
            wanted[best[0].owner] += size - len(best)
        states = [sequence.state for sequence in forest.sequences]
        self._cache.open_trees([(s, 1 + n) for s, n in zip(states, wanted, strict=True) if n])
        for part, root, nodes, most in zip(round.parts, forest.roots, chosen, wanted, strict=True):
            room = self._cache.reserve_lookahead(part.sequence.state, 1 + most) - 1 if most else 0
            if room > 0:
                part.tree = forest.tree(root, nodes[:room], max(0, room - len(nodes)))


def _mean_length(sequences: list[Sequence]) -> int:
    return sum(len(each.tokens) for each in sequences) // len(sequences)
