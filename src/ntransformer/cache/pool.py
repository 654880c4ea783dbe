"""Who holds each KV page. What the pages contain is the prefix index's business."""

from collections import OrderedDict


class PagePool:
    """A page is held by one or more sequences, idle but worth keeping, or empty.

    Beyond the `pages` that may be held at once, there are `idle` more.
    """

    def __init__(self, pages: int, idle: int = 0) -> None:
        self._holders, self._beyond = [0] * (pages + idle), idle
        self._empty = list(reversed(range(pages + idle)))
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        """Below 0 while a prefix that has just been matched is too long to be held."""
        return len(self._empty) + len(self._idle) - self._beyond

    @property
    def has_empty(self) -> bool:
        return bool(self._empty)

    @property
    def has_other(self) -> bool:
        """Than those that are held."""
        return bool(self._empty or self._idle)

    @property
    def oldest(self) -> int | None:
        """Of the idle ones."""
        return next(iter(self._idle), None)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def take(self) -> int:
        """An empty one."""
        page = self._empty.pop()
        self._holders[page] = 1
        return page

    def share(self, page: int) -> None:
        """Adds a holder to a page that is held or idle."""
        if not self._holders[page]:
            del self._idle[page]
        self._holders[page] += 1

    def release(self, page: int, *, keep: bool) -> bool:
        """Whether that has left it empty."""
        self._holders[page] -= 1
        if self._holders[page]:
            return False
        if keep:
            self._idle[page] = None
        else:
            self._empty.append(page)
        return not keep
