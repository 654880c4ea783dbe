"""Copies a value from the tape as strict JSON, while it arrives. Nothing is ever evaluated.

Valid JSON passes unchanged. Models also write Python's and JavaScript's spellings, raw line breaks
in strings and commas before a closing bracket, whose meaning is as plain.
"""

import json
import re
import string
from typing import NamedTuple, Protocol

from ntransformer.text.replies.tape import Reading, Tag, Tape

DEEPEST = 100
"""Clients' parsers recurse, as this one does."""

_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
WORDS = {"True": "true", "False": "false", "None": "null"}
_HEX_DIGITS = {"u": 4, "x": 2, "U": 8}


class BrokenError(Exception):
    """The tape stands at the first item that has not been copied."""


class Sink(Protocol):
    def add(self, text: str) -> None: ...

    def commit(self) -> None:
        """A value has begun well."""


class Text(list[str]):
    """A sink that keeps what it gets."""

    add = list.append

    def commit(self) -> None:
        pass


class Notation(NamedTuple):
    quotes: tuple[str, ...] = ('"', "'")
    raw_quote: str = ""
    """Between two of these, nothing is escaped."""
    keywords: bool = False
    """The arguments are those of a Python call."""


JSON = Notation()
PYTHON = Notation(('"""', "'''", '"', "'"), keywords=True)


def escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def is_name(item: str) -> bool:
    return item.isalnum() or item in ("_", "-", ".")


class Copier:
    def __init__(self, tape: Tape, sink: Sink, notation: Notation = JSON) -> None:
        self._tape, self._sink, self._notation = tape, sink, notation

    def arguments(self) -> Reading[None]:
        opener, closer, colon = "()=" if self._notation.keywords else "{}:"
        if not (yield from self._tape.take(opener)):
            raise BrokenError
        yield from self._container(closer, colon, 0)

    def value(self, depth: int = 0) -> Reading[None]:
        tape = self._tape
        brackets = {"{": "}", "[": "]"} | ({"(": ")"} if self._notation.keywords else {})
        if closer := brackets.get((yield from tape.peek())):
            if depth == DEEPEST:
                raise BrokenError
            tape.at += 1
            yield from self._container(closer, ":" * (closer == "}"), depth + 1)
        elif not (yield from self._string(is_value=True)):
            start = tape.at
            word = yield from tape.run(lambda item: is_name(item) or item == "+")
            word = WORDS.get(word, word)
            if not (word in WORDS.values() or _NUMBER.fullmatch(word)):
                tape.at = start
                raise BrokenError
            self._sink.add(word)
            self._sink.commit()

    def _container(self, closer: str, colon: str, depth: int) -> Reading[None]:
        tape, add = self._tape, self._sink.add
        add("{" if colon else "[")
        gap = yield from tape.blank()
        while not (yield from tape.take(closer)):
            add(gap)
            if colon:
                yield from self._key(colon)
            yield from self.value(depth)
            add((yield from tape.blank()))
            if gap := (yield from tape.take(",")):
                gap += yield from tape.blank()
            elif not (yield from tape.sees(closer)):
                raise BrokenError
        add(gap.removeprefix(",") + ("}" if colon else "]"))

    def _key(self, colon: str) -> Reading[None]:
        tape, add = self._tape, self._sink.add
        if not (yield from self._string(is_value=False)):
            if not (word := (yield from tape.run(lambda item: is_name(item) or item == "$"))):
                raise BrokenError
            add(f'"{word}"')
        add((yield from tape.blank()))
        if not (yield from tape.take(colon)):
            raise BrokenError
        add(":" + (yield from tape.blank()))

    def _string(self, *, is_value: bool) -> Reading[bool]:
        tape, add, notation = self._tape, self._sink.add, self._notation
        if not (quote := (yield from tape.take(notation.raw_quote, *notation.quotes))):
            return False
        by_token = isinstance(tape.items[tape.at - 1], Tag)
        add('"')
        if is_value:
            self._sink.commit()
        while not (yield from tape.take(quote, tokens=by_token)):
            if not (item := (yield from tape.next())):
                raise BrokenError
            is_escape = item == "\\" and quote != notation.raw_quote
            add((yield from self._escape()) if is_escape else escaped(item))
        add('"')
        return True

    def _escape(self) -> Reading[str]:
        """A backslash that escapes nothing, as in a pattern or a path, is meant as it stands."""
        tape, start = self._tape, self._tape.at
        letter = yield from tape.next()
        if letter == "'":
            return letter
        if len(letter) == 1 and letter in '"\\/bfnrt':
            return "\\" + letter
        if letter == "u" or (letter in _HEX_DIGITS and self._notation.keywords):
            digits = yield from tape.run(string.hexdigits.__contains__, _HEX_DIGITS[letter])
            if len(digits) == _HEX_DIGITS[letter] and (code := int(digits, 16)) < 0x110000:
                return f"\\u{digits}" if letter == "u" else json.dumps(chr(code))[1:-1]
        tape.at = start
        return "\\\\"
