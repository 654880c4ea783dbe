"""The text of a reply so far, for parsers that are written as if all of it were there.

A parser is a generator that yields when it must wait. So it reads each character a bounded number
of times, and what it finds cannot depend on how the text was cut into tokens.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

from ntransformer.text.tokenizer import Tokenizer

_T = TypeVar("_T")
Reading = Generator[None, None, _T]

BLANK = frozenset(" \t\r\n")


class Tag(str):
    """A marker that was drawn as one token, not spelt."""

    __slots__ = ()


class Control(Tag):
    """One that has no text of its own. Its spelling in plain characters never stands for it."""

    __slots__ = ()


class Tape:
    """An item is a character or a `Tag`. A parser goes back by setting `at`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.items: list[str] = []
        self.at = 0
        self.ended = False
        self.cut = False
        """The reply was ended from outside, so the model had more to say."""
        self.starved = False
        """Something was looked for beyond the end."""
        self.fence: Callable[[], Reading[bool]] | None = None
        """Tells whether the tape is to look as if it ended here."""
        self._tokenizer = tokenizer
        self._markers: dict[str, dict[int, bool]] = {}

    def over(self, text: str) -> "Tape":
        """Another tape, which holds all of a plain text."""
        tape = Tape(self._tokenizer)
        tape.items, tape.ended, tape._markers = list(text), True, self._markers
        return tape

    def peek(self) -> Reading[str]:
        """The next item, or "" at the end."""
        if self.fence and (yield from self.fence()):
            return ""
        return (yield from self._item(self.at))

    def next(self) -> Reading[str]:
        item = yield from self.peek()
        self.at += bool(item)
        return item

    def take(self, *marks: str, tokens: bool = False) -> Reading[str]:
        """Passes the first of the marks that comes next. With `tokens`, no tag may be spelt."""
        for mark in marks:
            if mark and (end := (yield from self._match(mark, tokens))):
                self.at = end
                return mark
        return ""

    def sees(self, *marks: str, tokens: bool = False) -> Reading[bool]:
        start = self.at
        found = yield from self.take(*marks, tokens=tokens)
        self.at = start
        return bool(found)

    def run(self, accept: Callable[[str], object], most: int = -1) -> Reading[str]:
        """Passes items for as long as they are accepted."""
        start = self.at
        while self.at - start != most and (item := (yield from self.peek())) and accept(item):
            self.at += 1
        return "".join(self.items[start : self.at])

    def blank(self) -> Reading[str]:
        return self.run(BLANK.__contains__)

    def prose(self, start: int, end: int | None = None) -> str:
        """What has been passed since `start`, as it is printed."""
        items = self.items[start : self.at if end is None else end]
        return "".join(item for item in items if not isinstance(item, Control))

    def _item(self, at: int) -> Reading[str]:
        while at >= len(self.items):
            if self.ended:
                self.starved = True
                return ""
            yield
        return self.items[at]

    def _match(self, mark: str, tokens: bool) -> Reading[int]:
        at, done = self.at, 0
        while done < len(mark):
            item = yield from self._item(at)
            if not (item and mark.startswith(item, done)):
                return 0
            if not isinstance(item, Tag):
                control = self._markers_in(mark).get(done)
                if control or (tokens and control is not None):
                    return 0
            at, done = at + 1, done + len(item)
        return at

    def _markers_in(self, mark: str) -> dict[int, bool]:
        """Where each begins, and whether it is a control token."""
        if mark not in self._markers:
            found, at, tokenizer = {}, 0, self._tokenizer
            for part in tokenizer.split_markers(mark):
                if isinstance(part, int):
                    found[at] = not tokenizer.piece(part)
                    part = tokenizer.decode([part], special=True, strip_space=False)
                at += len(part)
            self._markers[mark] = found
        return self._markers[mark]
