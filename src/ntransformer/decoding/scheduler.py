"""Chooses the rows of each step, and keeps the pages and the prefix index in line with them."""

from collections.abc import Callable

from ntransformer.cache.pool import PagePool
from ntransformer.cache.prefixes import ROOT, PrefixIndex
from ntransformer.decoding.sampling import GREEDY
from ntransformer.decoding.sequence import Sequence, Update
from ntransformer.program.batch import PAGE_SIZE, Batch, Capacity, SamplingParams, Span, StepResult

TWIN_TOKENS = 4 * PAGE_SIZE
"""A prompt sits out a pass if another is about to compute at least this much of it."""


class Scheduler:
    """Oldest first. A sequence that lacks pages takes them from paused ones, then the youngest.

    Nothing counts as written before `commit`, so a step that fails needs no undoing. Recurrent
    states are the exception: a seated sequence holds a set of them, and loses it with its pages.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.sequences: list[Sequence] = []
        self.pool = PagePool(capacity.pages)
        self._index = PrefixIndex()
        self.drafted = [0] * capacity.pages
        """How many of each page's first cells a draft model has written in its own KV."""
        self._free_states = list(range(capacity.sequences))
        self.preemptions = 0
        self.books_open = False
        """Set during bookkeeping. If Ctrl-C leaves it set, nothing here can be trusted."""

    def reset(self) -> None:
        """Forgets all KV. Unfinished sequences will compute theirs again."""
        self.pool, self._index = PagePool(self.capacity.pages), PrefixIndex()
        self._free_states = list(range(self.capacity.sequences))
        for sequence in self.sequences:
            sequence.pages, sequence.filled, sequence.recurrent = (), 0, None
        self.books_open = False

    def reap(self) -> None:
        """Takes back the pages of sequences that have finished or been cancelled."""
        for sequence in [each for each in self.sequences if each.finished or each.cancelled]:
            self._evict(sequence)
            self.sequences.remove(sequence)

    def schedule(self) -> tuple[list[Sequence], Batch]:
        """The next batch, and the sequence behind each of its spans."""
        self.reap()
        capacity = self.capacity
        chosen: list[Sequence] = []
        spans: list[Span] = []
        outputs: list[int] = []
        draws: list[SamplingParams] = []
        underway: set[tuple[int, ...]] = set()
        rows = 0
        for sequence in self.sequences:
            if sequence.allowance <= 0:
                continue
            tokens, wanted = sequence.tokens, sequence.wanted
            if arriving := not sequence.pages:
                self._claim_prefix(sequence)
                if self._next_stretch(sequence) in underway:
                    self._evict(sequence)
                    continue
            short = len(sequence.pages) * PAGE_SIZE < len(tokens)
            if short and not self._seat(sequence, chosen, arriving):
                break
            start = sequence.filled
            end = min(
                len(tokens), start + capacity.rows - rows, wanted + capacity.outputs - len(outputs)
            )
            if end - start >= TWIN_TOKENS and (stretch := self._next_stretch(sequence)):
                underway.add(stretch)
            chosen.append(sequence)
            states = sequence.recurrent or 0
            spans.append(Span(tuple(tokens[start:end]), start, sequence.pages, None, states))
            for cell in range(wanted, end):
                outputs.append(rows + cell - start)
                draws.append(sequence.sampler.draw(tokens) if cell == len(tokens) - 1 else GREEDY)
            rows += end - start
            if (
                rows == capacity.rows
                or len(outputs) == capacity.outputs
                or len(spans) == capacity.sequences
            ):
                break
        return chosen, Batch(tuple(spans), tuple(outputs), tuple(draws))

    def commit(
        self, chosen: list[Sequence], batch: Batch, result: StepResult, read
    ) -> list[Update]:
        """Records a step that has succeeded."""
        updates = []
        last = 0
        for sequence, span in zip(chosen, batch.spans, strict=True):
            end = sequence.filled = span.end
            if self._reuses(sequence):
                for page in range(span.start // PAGE_SIZE, end // PAGE_SIZE):
                    self._publish(sequence, page)
            logits = None
            if end > sequence.wanted:
                first, last = last, last + end - sequence.wanted
                sequence.wanted = end
                if sequence.request.logits_from is not None:
                    logits = read(range(first, last))
            if end < len(sequence.tokens):
                updates.append(Update(sequence, (), logits))
            elif sequence.request.processors:
                row, draw = read(range(last - 1, last))[0], batch.draws[last - 1]
                updates.append(sequence.accept_steered(row, draw, logits))
            else:
                updates.append(sequence.accept(result.tokens[last - 1], logits))
        return updates

    def cached(self, tokens: list[int]) -> list[int]:
        """The pages that hold the start of these tokens."""
        return self._index.match(tokens, len(tokens))

    def restore(self, sequence: Sequence, pages: int, fill: Callable[[int, int], bool]) -> None:
        """Caches the first pages of a sequence yet to come, as far as no other must give way.

        `fill` is given the number of each page that is missing and its place in the pool.
        """
        self.books_open = True
        self.reap()
        self._claim_prefix(sequence)
        for number in range(len(sequence.pages), min(pages, sequence.wanted // PAGE_SIZE)):
            if not self.pool.available:
                break
            self._extend(sequence, 1)
            if not fill(number, sequence.pages[-1]):
                break
            self._publish(sequence, number)
        self._evict(sequence)
        self.books_open = False

    def lend(self, sequence: Sequence, cells: int) -> int:
        """Finds up to that many cells in all, for a tree. No other sequence gives up a page."""
        cells = min(cells, self.capacity.context)
        missing = min(-(-cells // PAGE_SIZE) - len(sequence.pages), self.pool.available)
        if missing > 0:
            self.books_open = True
            self._extend(sequence, missing)
            self.books_open = False
        return min(cells, len(sequence.pages) * PAGE_SIZE)

    def advance(self, sequence: Sequence, filled: int) -> None:
        """Records that a tree's accepted path is in place, and takes back the pages lent."""
        start = sequence.filled
        sequence.filled = sequence.wanted = filled
        if self._reuses(sequence):
            for page in range(start // PAGE_SIZE, filled // PAGE_SIZE):
                self._publish(sequence, page)
        needed = -(-len(sequence.tokens) // PAGE_SIZE)
        for page in reversed(sequence.pages[needed:]):
            self.pool.release(page, keep=False)
        sequence.pages = sequence.pages[:needed]

    def _reuses(self, sequence: Sequence) -> bool:
        """Pages are of no use without the recurrent states that went with them."""
        return sequence.request.reuse_prefix and not self.capacity.states

    def _next_stretch(self, sequence: Sequence) -> tuple[int, ...] | None:
        """Names what it computes next, if that could as well come from the cache."""
        page = sequence.filled // PAGE_SIZE
        start, end = page * PAGE_SIZE, page * PAGE_SIZE + TWIN_TOKENS
        if not self._reuses(sequence) or end > sequence.wanted:
            return None
        return (sequence.pages[page - 1] if page else ROOT, *sequence.tokens[start:end])

    def _claim_prefix(self, sequence: Sequence) -> None:
        if self._reuses(sequence):
            sequence.pages = tuple(self._index.match(sequence.tokens, sequence.wanted))
            sequence.filled = len(sequence.pages) * PAGE_SIZE
            for page in sequence.pages:
                self.pool.share(page)

    def _seat(self, sequence: Sequence, chosen: list[Sequence], arriving: bool) -> bool:
        """Finds pages for all of the sequence's tokens, so that no prefill stalls halfway."""
        missing = -(-len(sequence.tokens) // PAGE_SIZE) - len(sequence.pages)
        # Without a page to spare for each that still grows, a newcomer would be evicted at once.
        spare = sum(map(_will_grow, chosen)) if arriving else 0
        needs_states = arriving and self.capacity.states > 0
        while self.pool.available < missing + spare or (needs_states and not self._free_states):
            victim = self._victim({sequence, *chosen})
            if victim is None:
                if arriving:
                    self._evict(sequence)
                return False
            self._evict(victim)
            self.preemptions += 1
        self._extend(sequence, missing)
        if needs_states:
            sequence.recurrent = self._free_states.pop()
        return True

    def _extend(self, sequence: Sequence, pages: int) -> None:
        fresh = tuple(self.pool.take() for _ in range(pages))
        for page in fresh:
            self._index.forget(page)
            self.drafted[page] = 0
        sequence.pages += fresh

    def _victim(self, spared: set[Sequence]) -> Sequence | None:
        others = [other for other in self.sequences if other.pages and other not in spared]
        return min(reversed(others), key=lambda other: other.allowance > 0, default=None)

    def _evict(self, sequence: Sequence) -> None:
        # Last page first: the pool then reuses a page before its parent, as the index needs.
        for page in reversed(sequence.pages):
            self.pool.release(page, keep=page in self._index)
        if sequence.recurrent is not None:
            self._free_states.append(sequence.recurrent)
        sequence.pages, sequence.filled, sequence.recurrent = (), 0, None

    def _publish(self, sequence: Sequence, number: int) -> None:
        """Offers a page that has just filled, or trades it for a twin that got there first."""
        pages = sequence.pages
        tokens = tuple(sequence.tokens[number * PAGE_SIZE : (number + 1) * PAGE_SIZE])
        known = self._index.add(pages[number - 1] if number else ROOT, tokens, pages[number])
        if known != pages[number]:
            self.pool.share(known)
            self.pool.release(pages[number], keep=False)
            sequence.pages = (*pages[:number], known, *pages[number + 1 :])


def _will_grow(sequence: Sequence) -> bool:
    """The last token gets no cell."""
    return len(sequence.pages) * PAGE_SIZE < sequence.max_length - 1
