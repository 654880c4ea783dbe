"""The states that keep something of every token, in pages that sequences share."""

from collections.abc import Callable, Sequence

from ntransformer.cache.pool import PagePool
from ntransformer.cache.prefixes import ROOT, PrefixIndex
from ntransformer.cache.state import SequenceState
from ntransformer.program.batch import PAGE_SIZE


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def page_before(pages: Sequence[int], number: int) -> int:
    return pages[number - 1] if number else ROOT


class PagedStates:
    """Full and windowed layers have one table, so a page holds its tokens' KV in all of them."""

    def __init__(self, pages: int) -> None:
        self.pool, self.index = PagePool(pages), PrefixIndex()
        self.on_reuse: Callable[[int], None] = lambda page: None
        """Is told of each page that is about to be given other tokens."""

    def share(self, state: SequenceState, pages: Sequence[int]) -> None:
        state.pages = tuple(pages)
        for page in pages:
            self.pool.share(page)

    def extend(self, state: SequenceState, tokens: int) -> None:
        """To room for that many tokens, or as far as there are pages that nobody holds."""
        missing = min(pages_for(tokens) - len(state.pages), self.pool.available)
        fresh = tuple(self.pool.take() for _ in range(missing))
        for page in fresh:
            self.index.forget(page)
            self.on_reuse(page)
        state.pages += fresh

    def trim(self, state: SequenceState, tokens: int) -> None:
        # Last page first: the pool then reuses a page before its parent, as the index needs.
        kept = pages_for(tokens)
        for page in reversed(state.pages[kept:]):
            self.pool.release(page, keep=page in self.index)
        state.pages = state.pages[:kept]

    def publish(self, state: SequenceState, number: int) -> int:
        """Offers a page's computed tokens, or trades it for a duplicate that got there first."""
        pages, start = state.pages, number * PAGE_SIZE
        tokens = tuple(state.tokens[start : min(start + PAGE_SIZE, state.computed)])
        known = self.index.add(page_before(pages, number), tokens, pages[number])
        if known != pages[number]:
            self.pool.share(known)
            self.pool.release(pages[number], keep=False)
            state.pages = (*pages[:number], known, *pages[number + 1 :])
        return known

    def refresh(self, page: int) -> None:
        """Makes an idle page the last to be reused. Its parent must be held."""
        self.pool.share(page)
        self.pool.release(page, keep=True)

    def discard(self, page: int) -> None:
        """Of a page that has no child."""
        self.index.forget(page)
        self.pool.share(page)
        self.pool.release(page, keep=False)
