"""Which pages still have the KV of the layers that see only the latest tokens."""

import math
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence

from ntransformer.cache.checkpoints import GENERATION_PROMPT, INTERVAL
from ntransformer.cache.prefixes import PrefixIndex
from ntransformer.cache.state import SequenceState, StateMemory
from ntransformer.program.batch import PAGE_SIZE, SPARE_WINDOWS, WindowRoom, pages_for

_REGULAR_SHARE = 0.1
"""Of the full layers' KV, what the windows at regular intervals may add."""

_FEWEST_SPARE = 32


class Windows:
    """A prefix resumes only where a whole window is there, so some are left behind.

    Those at the end of a chat's latest prompt and reply are *kept* for as long as their pages are.
    Those at forks, at earlier turns and at regular intervals are *spare*, and the oldest go once
    they are more than a small share of all state.
    """

    def __init__(self, memory: StateMemory, room: WindowRoom, index: PrefixIndex) -> None:
        self._memory, self._room, self._index = memory, room, index
        self._holders: dict[int, int] = {}
        self._kept: OrderedDict[int, None] = OrderedDict()
        self._spare: OrderedDict[int, None] = OrderedDict()
        self._wanted: dict[int, OrderedDict[int, None]] = {}
        """Where a page is to go once its last holder has let go."""
        apart = room.tokens / (_REGULAR_SHARE * room.ratio) if room.ratio else 1 << 40
        self._interval = INTERVAL * math.ceil(apart / INTERVAL)

    def __contains__(self, page: int) -> bool:
        return page in self._holders or page in self._kept or page in self._spare

    def resumes(self, pages: Sequence[int], length: int) -> bool:
        return all(
            page in self for page in pages[self._room.first_page(length) : pages_for(length)]
        )

    def lengths(self, pages: Sequence[int]) -> Iterator[int]:
        """Of the whole pages, rising, those after which a sequence can resume."""
        lacking = -1
        for number, page in enumerate(pages):
            lacking = lacking if page in self else number
            if lacking < self._room.first_page(length := (number + 1) * PAGE_SIZE):
                yield length

    def resume(self, state: SequenceState, fork: int) -> None:
        """For one that has been matched, and whose tokens are known up to `fork`."""
        first = self._room.first_page(state.computed)
        for page in state.pages[:first]:
            if page in self._kept:
                self._spare[page] = self._kept.pop(page)
        state.window, state.shared = range(first, first), len(state.pages)
        state.anchors = state.computed, fork, len(state.tokens)
        self.hold(state, len(state.pages) * PAGE_SIZE)

    def has_room(self, state: SequenceState, pages: int, held: Collection[SequenceState]) -> bool:
        """For it to have so many pages, whatever all that are `held` then go on to compute."""
        lease, most = self._room.lease, self._room.pages + self._room.beyond
        counts = [(each, pages if each is state else len(each.pages)) for each in held]
        if sum(min(lease, count) for _, count in counts) <= most:
            return True
        shared = {page for each in held for page in each.pages[each.window.start : each.shared]}
        return len(shared) + sum(min(lease, count - each.shared) for each, count in counts) <= most

    def hold(self, state: SequenceState, tokens: int) -> None:
        """Up to so many, which are about to be written if they have not been."""
        if (stop := pages_for(tokens)) > state.window.stop:
            for page in state.pages[state.window.stop : stop]:
                self._take(page)
            state.window = range(state.window.start, stop)

    def slide(self, state: SequenceState) -> None:
        """Lets go of what lies before the window of its next token."""
        first = min(self._room.first_page(state.computed), state.window.stop)
        if first > state.window.start:
            for number in range(state.window.start, first):
                self._release(state.pages[number], self._use_of(state, number))
            state.window = range(first, state.window.stop)
            self._limit_spare()

    def trim(self, state: SequenceState, pages: int) -> None:
        """Lets go of all but those of its first so many pages."""
        stop = max(state.window.start, min(pages, state.window.stop))
        for page in state.pages[stop : state.window.stop]:
            self._release(page, self._kept)
        state.window = range(state.window.start, stop)

    def trade(self, own: int, known: int) -> None:
        """A holder of one page is to have a duplicate in its place."""
        if own in self._holders:
            if known not in self:
                self._memory.hand_over_window(own, known)
            self._take(known)
            self._release(own, None)

    def lend(self, page: int) -> None:
        """Holds it until `take_back`."""
        self._take(page)

    def take_back(self, page: int) -> None:
        self._release(page, self._kept)

    def forget(self, page: int) -> None:
        """Of a page that nobody holds."""
        self._kept.pop(page, None)
        self._spare.pop(page, None)

    def shed(self) -> bool:
        if idle := self._spare or self._kept:
            self._memory.discard_window(idle.popitem(last=False)[0])
            return True
        return False

    def _take(self, page: int) -> None:
        self.forget(page)
        self._holders[page] = self._holders.get(page, 0) + 1

    def _release(self, page: int, use: OrderedDict[int, None] | None) -> None:
        if use is not None and self._wanted.get(page) is not self._kept:
            self._wanted[page] = use
        self._holders[page] -= 1
        if not self._holders[page]:
            del self._holders[page]
            if (use := self._wanted.pop(page, None)) is not None and page in self._index:
                use[page] = None
            else:
                self._memory.discard_window(page)

    def _use_of(self, state: SequenceState, number: int) -> OrderedDict[int, None] | None:
        first_page, (start, fork, prompt) = self._room.first_page, state.anchors
        if first_page(prompt - GENERATION_PROMPT - PAGE_SIZE) <= number < pages_for(prompt):
            return self._kept
        regular = (number * PAGE_SIZE // self._interval + 1) * self._interval
        serves = (first_page(n) <= number < pages_for(n) for n in (start, fork, regular))
        return self._spare if any(serves) else None

    def _limit_spare(self) -> None:
        needed = self._room.ratio * len(self._index) + len(self._holders)
        while len(self._spare) > max(_FEWEST_SPARE, SPARE_WINDOWS * needed):
            self.shed()
