"""Which page holds the KV of which tokens."""

from ntransformer.program.batch import PAGE_SIZE

ROOT = -1
"""Stands for the page before a sequence's first."""

_Key = tuple[int, tuple[int, ...]]


class PrefixIndex:
    """A tree of pages, each named by the page before it and by its own tokens. Only a leaf may
    have fewer than a page's worth.

    Names are compared whole, so there is no hash to collide. They stay true as long as a page is
    forgotten before its parent is.
    """

    def __init__(self) -> None:
        self._pages: dict[_Key, int] = {}
        self._keys: dict[int, _Key] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._keys

    def __len__(self) -> int:
        return len(self._keys)

    def match(self, tokens: list[int], limit: int) -> list[int]:
        """The pages of the longest known prefix of `tokens[:limit]`."""
        pages = [ROOT]
        for start in range(0, limit - PAGE_SIZE + 1, PAGE_SIZE):
            page = self._pages.get((pages[-1], tuple(tokens[start : start + PAGE_SIZE])))
            if page is None:
                break
            pages.append(page)
        return pages[1:]

    def find(self, parent: int, tokens: tuple[int, ...]) -> int | None:
        return self._pages.get((parent, tokens))

    def add(self, parent: int, tokens: tuple[int, ...], page: int) -> int:
        """Returns the page now known for these tokens: an earlier one wins."""
        known = self._pages.setdefault((parent, tokens), page)
        self._keys[known] = (parent, tokens)
        return known

    def forget(self, page: int) -> None:
        if page in self._keys:
            del self._pages[self._keys.pop(page)]
