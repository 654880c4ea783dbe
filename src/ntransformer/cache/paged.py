"""The states that keep something of every token, in pages that sequences share."""

from collections.abc import Callable, Collection, Sequence

from ntransformer.cache.pool import PagePool
from ntransformer.cache.prefixes import ROOT, PrefixIndex
from ntransformer.cache.state import SequenceState, StateMemory
from ntransformer.cache.windows import Windows
from ntransformer.program.batch import PAGE_SIZE, pages_for


def page_before(pages: Sequence[int], number: int) -> int:
    return pages[number - 1] if number else ROOT


class PagedStates:
    """A page stands for its tokens' KV in all layers, though the windowed ones' may have gone."""

    def __init__(self, memory: StateMemory) -> None:
        self._memory, capacity = memory, memory.capacity
        self.pool, self.index = PagePool(capacity.pages, capacity.idle_pages), PrefixIndex()
        self.windows = Windows(memory, capacity.windows, self.index) if capacity.windows else None
        self.on_eviction: list[Callable[[int], None]] = []
        """Each is told of a page or checkpoint that is about to go, while it can be read."""

    def resumable(self, pages: Sequence[int]) -> int:
        """The most tokens of these known pages that a sequence can start after."""
        if self.windows is None:
            return len(pages) * PAGE_SIZE
        return max(self.windows.lengths(pages), default=0)

    def resumes(self, pages: Sequence[int], length: int) -> bool:
        return self.windows is None or self.windows.resumes(pages, length)

    def share(self, state: SequenceState, known: Sequence[int]) -> None:
        """Gives it the whole pages of its computed tokens."""
        state.pages = tuple(known[: state.computed // PAGE_SIZE])
        for page in state.pages:
            self.pool.share(page)
        if self.windows is not None:
            self.windows.resume(state, len(known) * PAGE_SIZE)

    def has_room(
        self, state: SequenceState, tokens: int, held: Collection[SequenceState], spare: int = 0
    ) -> bool:
        pages = pages_for(tokens)
        return self.pool.available >= pages - len(state.pages) + spare and (
            self.windows is None or self.windows.has_room(state, pages, held)
        )

    def extend(self, state: SequenceState, tokens: int) -> None:
        """To room for that many tokens, or as far as there are pages that nobody holds."""
        fresh = []
        for _ in range(min(pages_for(tokens) - len(state.pages), self.pool.available)):
            if not self.pool.has_empty:
                self.shed()
            fresh.append(self.pool.take())
        if fresh:
            state.pages += tuple(fresh)

    def fork(self, state: SequenceState, page: int, tokens: int) -> None:
        """Gives it a page of its own with those of another, which may be idle and have no child."""
        self.pool.share(page)
        if self.windows is not None:
            self.windows.lend(page)
        is_alone = len(state.pages) < pages_for(state.computed) and not self.pool.has_other
        if is_alone:
            self._forget(page)
            self.pool.share(page)
            state.pages += (page,)
        elif len(state.pages) < pages_for(state.computed):
            if not self.pool.has_empty:
                self.shed()
            state.pages += (self.pool.take(),)
        self.will_write(state, state.computed)
        if not is_alone:
            own = state.pages[state.computed // PAGE_SIZE]
            moves = [(page * PAGE_SIZE + n, own * PAGE_SIZE + n) for n in range(tokens)]
            self._memory.move_kv(moves)
        if self.windows is not None:
            self.windows.take_back(page)
        self._release(page)

    def will_write(self, state: SequenceState, tokens: int) -> None:
        if self.windows is not None:
            self.windows.hold(state, tokens)

    def commit(self, state: SequenceState, start: int) -> None:
        """Its tokens from there on have been computed."""
        if state.reusable:
            for number in range(start // PAGE_SIZE, state.computed // PAGE_SIZE):
                self.publish(state, number)
        if self.windows is not None:
            self.windows.slide(state)

    def trim(self, state: SequenceState, tokens: int) -> None:
        if (kept := pages_for(tokens)) >= len(state.pages):
            return
        if self.windows is not None:
            self.windows.trim(state, kept)
        # Last page first: the pool then reuses a page before its parent, as the index needs.
        for page in reversed(state.pages[kept:]):
            self._release(page)
        state.pages = state.pages[:kept]

    def publish(self, state: SequenceState, number: int) -> int:
        """Offers a page's computed tokens, or trades it for a duplicate that got there first."""
        pages, start = state.pages, number * PAGE_SIZE
        tokens = tuple(state.tokens[start : min(start + PAGE_SIZE, state.computed)])
        known = self.index.add(page_before(pages, number), tokens, pages[number])
        if known != pages[number]:
            self.pool.share(known)
            if self.windows is not None:
                self.windows.trade(pages[number], known)
            self._release(pages[number])
            state.pages = (*pages[:number], known, *pages[number + 1 :])
        return known

    def shed(self) -> bool:
        """Empties the page that has been idle longest, if any is."""
        if (page := self.pool.oldest) is None:
            return False
        self._forget(page)
        self.discard(page)
        return True

    def discard(self, page: int) -> None:
        """Of a page that has no child."""
        self.index.forget(page)
        self.pool.share(page)
        self._release(page)

    def announce(self, page: int) -> None:
        """No sequence will be able to resume there."""
        for tell in self.on_eviction:
            tell(page)

    def _forget(self, page: int) -> None:
        self.announce(page)
        self.index.forget(page)

    def _release(self, page: int) -> None:
        if self.pool.release(page, keep=page in self.index):
            if self.windows is not None:
                self.windows.forget(page)
            self._memory.discard(page)
