"""Who holds each KV page. What the pages contain is the prefix index's business."""

from collections import OrderedDict


class PagePool:
    """A page is held by one or more sequences, idle but worth keeping, or empty."""

    def __init__(self, pages: int) -> None:
        self._holders = [0] * pages
        self._empty = list(reversed(range(pages)))
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def take(self) -> int:
        """An empty page if there is one, else the one that has been idle longest."""
        page = self._empty.pop() if self._empty else self._idle.popitem(last=False)[0]
        self._holders[page] = 1
        return page

    def share(self, page: int) -> None:
        """Adds a holder to a page that is held or idle."""
        if not self._holders[page]:
            del self._idle[page]
        self._holders[page] += 1

    def release(self, page: int, *, keep: bool) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if keep:
            self._idle[page] = None
        else:
            self._empty.append(page)
