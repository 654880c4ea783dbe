"""Fills the spare rows of a decoding pass with guesses, and keeps those that the model draws too.

Every token still comes from the model's own logits and the draw that plain decoding would make,
so a guess can change the speed and nothing else.
"""

from collections.abc import Callable
from collections.abc import Sequence as Listing
from dataclasses import dataclass
from time import perf_counter

from ntransformer.decoding.scheduler import Scheduler
from ntransformer.decoding.sequence import Sequence, Update
from ntransformer.decoding.tree import Forest, Node, gather
from ntransformer.program.batch import Batch, StepResult
from ntransformer.speculation.controller import HORIZON, OverheadBudget, PassTimer
from ntransformer.speculation.costs import MarginalCosts
from ntransformer.speculation.drafter import SHORT_LAG, WIDTH, Draft, Drafter
from ntransformer.speculation.lookup import Lookup

DEPTH = 24
MOST_ROWS = 256

_DRAFT_SHARE, _LOOKUP_SHARE = 0.0225, 0.01
"""Of plain decoding's time, what each may lose."""
_MARGIN = 0.05
"""Tokens that a tree must be expected to gain for each sequence."""
_READING_SHARE = 0.0125
"""And what a draft may spend on reading the text, with nothing to show that it will pay."""
_USUAL_DEPTH, _USUAL_TOKENS = 3, 3.0
"""A fair draft's short chain, and the tokens that a round then gives."""
_SURE_TIME = 0.6
"""If that round would cut the time to less than this share, the difference may go on reading."""

Moves = Callable[[Listing[tuple[int, int]]], None]


@dataclass(frozen=True, slots=True, kw_only=True)
class Speculation:
    predict: Callable[[int], float]
    """Seconds for a pass of so many rows. Only the ratios matter, and only until it is timed."""
    draft: Draft | None = None
    predict_draft: Callable[[int], float] | None = None
    """The same for a step of a draft that has to read the text for itself."""
    lookup: bool = True
    depth: int | None = None
    nodes: int | None = None
    """For each sequence. Given this, every pass verifies a tree, whether that pays or not."""
    exhaustive: bool = False
    """With `nodes`, grows each tree to full depth and width, to time the dearest round."""
    clock: Callable[[], float] = perf_counter


class Speculator:
    """A round is `propose`, the pass, `commit` if there is a forest, and `account`."""

    def __init__(self, settings: Speculation, scheduler: Scheduler, move_kv: Moves) -> None:
        self._settings, self._scheduler, self._move_cells = settings, scheduler, move_kv
        self._clock = settings.clock
        self._rows = min(scheduler.capacity.rows, scheduler.capacity.outputs)
        self._depth = settings.depth or DEPTH
        self._lookup = Lookup() if settings.lookup else None
        draft = settings.draft
        self._drafter = None if draft is None else Drafter(draft, scheduler, self._clock)
        self._paces: dict[int, PassTimer] = {}
        self._draft_account, self._lookup_account = (
            OverheadBudget(_DRAFT_SHARE),
            OverheadBudget(_LOOKUP_SHARE),
        )
        self._last_payer: OverheadBudget | None = None

        # The round under way.
        self.forest: Forest | None = None
        self._pace: PassTimer | None = None
        self._payer: OverheadBudget | None = None
        self._plain_seconds = self._began = self._proposed = 0.0
        self._drafted: list[int] = []

    def propose(self, sequences: list[Sequence], plain: Batch) -> Batch:
        """The batch to run in place of `plain`, which is itself the batch of empty trees."""
        self.forest = self._pace = self._payer = None
        count = len(sequences)
        if 2 * count > self._rows or not all(map(_is_decoding, sequences)):
            return plain
        self._began = self._proposed = self._clock()
        if self._settings.nodes is None:
            forest, size = self._choose(sequences)
        else:
            size = min(self._settings.nodes * count, self._rows - count)
            forest = self._grow_to(sequences, size)
        if forest is not None:
            plain = forest.batch(self._seat(forest, size))
            self.forest = forest
        self._proposed = self._clock()
        return plain

    def commit(self, forest: Forest, batch: Batch, result: StepResult) -> list[Update]:
        updates, paths, moves = [], [], []
        first = 0
        for sequence, root, span in zip(forest.sequences, forest.roots, batch.spans, strict=True):
            path = forest.follow(root, result.tokens[first : first + len(span.tokens)])
            first += len(span.tokens)
            update = sequence.accept_all([token for _, token in path])
            del path[len(update.tokens) + (update.finish_reason == "stop") :]
            sequence.stats.drafted_tokens += self._drafted[root.owner]
            sequence.stats.accepted_tokens += len(path) - 1
            sequence.stats.draft_seconds += self._proposed - self._began
            moves += gather(span, [node.row for node, _ in path])
            updates.append(update)
            paths.append(path)
        if moves:
            self._move_cells(moves)
        if self._drafter and forest.roots[0].cell == 0:
            self._drafter.keep(batch.spans, paths)
        for sequence, path in zip(forest.sequences, paths, strict=True):
            self._scheduler.advance(sequence, sequence.filled + len(path))
        return updates

    def account(self, batch: Batch, updates: list[Update]) -> None:
        """Times the round, and charges whichever draft was tried in it."""
        if self._pace is None:
            return
        ended, count, plain = self._clock(), len(updates), self._plain_seconds
        seconds, rows, tokens = ended - self._began, len(batch.outputs), count
        if rows > count:
            tokens = sum(len(each.tokens) + (each.finish_reason == "stop") for each in updates)
        self._pace.record(rows, ended - self._proposed, tokens, seconds)
        if not plain:
            return
        if self._payer is not None:
            gain = (
                plain * tokens / count - seconds if rows > count else self._began - self._proposed
            )
            self._payer.settle(gain, plain)
        if self._last_payer is not None and rows == count:
            # Going back to a plain pass may restart the prefetch, which is the tree's doing.
            self._last_payer.settle(plain - (ended - self._proposed), plain)
        self._last_payer = self._payer if rows > count else None
        self._lookup_account.earn(seconds, plain)
        if self._drafter:
            self._draft_account.earn(seconds, plain)

    def _grow_to(self, sequences: list[Sequence], size: int) -> Forest:
        forest = self._plant(sequences)
        if self._drafter and self._can_draft(sequences):
            self._drafter.catch_up(sequences)
            if self._settings.exhaustive:
                ranks = max(size, WIDTH * len(sequences) * self._depth)
                self._drafter.grow(forest, self._depth, [0.0] * ranks, None)
            else:
                self._drafter.grow(forest, self._depth, [0.0] * size, 0.0)
        self._graft(forest)
        return forest

    def _choose(self, sequences: list[Sequence]) -> tuple[Forest | None, int]:
        count = len(sequences)
        if count not in self._paces:
            rows = min(self._rows, max(MOST_ROWS, 2 * count))
            self._paces[count] = PassTimer(count, rows, self._settings.predict)
        self._pace = self._paces[count]
        if (prices := self._pace.prices()) is None:
            self._plain_seconds = 0.0
            return None, 0
        self._plain_seconds = prices.plain_seconds
        left = max(each.max_length - len(each.tokens) for each in sequences)
        expected = min(left, HORIZON) * prices.plain_seconds

        if self._drafter and (
            ranks := self._draft_ranks(self._drafter, sequences, prices, expected)
        ):
            self._payer = self._draft_account
            self._drafter.catch_up(sequences)
            began, self._began = self._began, self._clock()
            self._payer.invest(self._began - began)
            for sequence in sequences:
                sequence.stats.draft_seconds += self._began - began
            forest = self._plant(sequences)
            deadline = self._began + self._payer.stake(prices.plain_seconds).likely
            self._drafter.grow(forest, self._depth, ranks, prices.rate, deadline)
            self._graft(forest)
        elif self._lookup and self._lookup_account.solvent(expected):
            self._payer = self._lookup_account
            found = list(map(self._lookup.search, sequences))
            if sum(map(self._lookup.promise, found)) <= prices.cheapest + _MARGIN * count:
                return None, 0
            forest = self._plant(sequences)
            for root, matches in zip(forest.roots, found, strict=True):
                self._lookup.graft(forest, root, matches)
        else:
            return None, 0
        chances = [node.chance for node in forest.ranking()]
        stake = self._payer.stake(prices.plain_seconds, self._clock() - self._began)
        return forest, prices.best_size(chances, _MARGIN * count, stake)

    def _can_draft(self, sequences: list[Sequence]) -> bool:
        return (
            self._drafter is not None
            and len(sequences) <= self._drafter.most_sequences
            and any(map(self._deepest, sequences))
        )

    def _draft_ranks(
        self, drafter: Drafter, sequences: list[Sequence], prices: MarginalCosts, expected: float
    ) -> list[float]:
        """The price of each rank of the largest tree that the draft may try, if it may try any."""
        account, plain = self._draft_account, prices.plain_seconds
        if not (account.solvent(expected) and self._can_draft(sequences)):
            return []
        if self._unfunded_reading(drafter, sequences) * plain > account.gains:
            return []
        return prices.by_rank(account.stake(plain))

    def _unfunded_reading(self, drafter: Drafter, sequences: list[Sequence]) -> float:
        """In plain passes: what the text so far costs the draft, beyond what it is sure to save."""
        unread = sum(drafter.lag(sequence) - SHORT_LAG for sequence in sequences)
        if (step := self._settings.predict_draft) is None or unread <= 0:
            return 0.0
        count, predict = len(sequences), self._settings.predict
        usual = predict(count * (1 + _USUAL_DEPTH)) + _USUAL_DEPTH * step(count)
        share = _READING_SHARE + max(0.0, _SURE_TIME - usual / _USUAL_TOKENS / predict(count))
        left = max(each.max_length - len(each.tokens) for each in sequences)
        return step(unread) / predict(count) - share * min(left, 2 * HORIZON)

    def _deepest(self, sequence: Sequence) -> int:
        if self._settings.exhaustive:
            return self._depth
        return min(self._depth, sequence.max_length - len(sequence.tokens) - 1)

    def _plant(self, sequences: list[Sequence]) -> Forest:
        return Forest(sequences, list(map(self._deepest, sequences)))

    def _graft(self, forest: Forest) -> None:
        if self._lookup:
            for sequence, root in zip(forest.sequences, forest.roots, strict=True):
                self._lookup.graft(forest, root, self._lookup.search(sequence))

    def _seat(self, forest: Forest, size: int) -> list[list[Node]]:
        """Each tree's part of the best `size` nodes, as far as it has cells for them."""
        chosen: list[list[Node]] = [[] for _ in forest.roots]
        best = forest.ranking()[:size]
        for node in best:
            chosen[node.owner].append(node)
        self._drafted = list(map(len, chosen))
        if self._settings.nodes is None:
            # Rows that nothing leads to round the batch up to a shape that the device has met.
            root = forest.roots[0]
            chosen[0] += (Node(0, root.token, root, 0.0) for _ in range(size - len(best)))
        for owner, (sequence, nodes) in enumerate(zip(forest.sequences, chosen, strict=True)):
            start = len(sequence.tokens)
            del nodes[self._scheduler.lend(sequence, start + len(nodes)) - start :]
            self._drafted[owner] = min(self._drafted[owner], len(nodes))
        return chosen


def _is_decoding(sequence: Sequence) -> bool:
    return (
        sequence.filled + 1 == len(sequence.tokens) > sequence.stats.prompt_tokens
        and sequence.request.logits_from is None
    )
