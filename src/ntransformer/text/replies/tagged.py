"""Reads arguments that stand in tags, and writes them as JSON."""

import json
from collections.abc import Sequence

from ntransformer.text.replies.forms import Tags, words
from ntransformer.text.replies.kinds import Kinds, Parameters
from ntransformer.text.replies.literals import BrokenError, Copier, Text, escaped
from ntransformer.text.replies.tape import Reading, Tape
from ntransformer.text.replies.transcript import Call

LONGEST_KEY = 128
_TELLING = 32
"""So much of a value's start decides whether it can stream as a string."""


class TaggedArguments:
    """A value is not escaped, so it may hold any tag, and a model may forget one. A tag therefore
    ends a value only if what follows it fits. Under a grammar (`bound`) there is no such doubt.

    `ends` close the function, and `openers` begin the next, which has one of the `names`.
    """

    def __init__(
        self,
        tape: Tape,
        call: Call,
        tags: Tags,
        parameters: Parameters,
        ends: Sequence[str],
        openers: Sequence[str],
        names: Sequence[str],
        *,
        bound: bool,
    ) -> None:
        self._tape, self._call, self._tags, self._parameters = tape, call, tags, parameters
        self._ends, self._openers, self._bound = ends, openers, bound
        self._after_opener = (*openers, "{", *names)
        self._closer = tags.after_value.strip()
        self._pad = "\n" if tags.after_key.endswith("\n") else ""
        self._seen: set[str] = set()

    def read(self) -> Reading[None]:
        tape, call = self._tape, self._call
        if (yield from tape.sees("{")):
            yield from Copier(tape, call).arguments()
            return
        call.add("{")
        while (key := (yield from self._key())) is not None:
            call.add(f'{", " if self._seen else ""}"{escaped(key)}": ')
            call.commit()
            self._seen.add(key)
            yield from self._value(self._parameters.kinds(key))
            yield from tape.blank()
        closed = yield from tape.sees(*self._ends, *(self._openers if self._seen else ()))
        # A model may also end its turn after the last value.
        if not closed and (self._cut_in_markup() or (yield from tape.peek()) or not self._seen):
            raise BrokenError
        call.add("}")

    def _cut_in_markup(self) -> bool:
        """If so, it is passed."""
        tape = self._tape
        if tape.cut and tape.starved:
            tape.at = len(tape.items)
        return tape.cut and tape.starved

    def _key(self) -> Reading[str | None]:
        tape, start = self._tape, self._tape.at
        *closers, last = words(self._tags.after_key)
        if (yield from tape.take(self._tags.before_key)):
            yield from tape.take(self._tags.before_key)
            stop = (*closers, last)[0][0]
            key = yield from tape.run(lambda item: item[0] not in ("<", stop), LONGEST_KEY)
            while (yield from tape.take(*closers)):
                yield from tape.blank()
            if key.strip() and (yield from tape.take(last)):
                yield from tape.take(self._pad)
                return key.strip()
        tape.at = start
        return None

    def _value(self, kinds: Kinds) -> Reading[None]:
        tape, call = self._tape, self._call
        if self._bound and kinds.others and not kinds.strings:
            yield from Copier(tape, call).value()
            yield from tape.take(self._tags.after_value)
            return
        held: list[str] | None = []
        tape.starved = False
        while not (yield from self._value_ends()):
            if self._cut_in_markup() or not (item := (yield from tape.next())):
                call.add("" if held is None else _unfinished("".join(held), kinds))
                raise BrokenError
            if held is None:
                call.add(escaped(item))
                continue
            held.append(item)
            if len(held) <= _TELLING and not kinds.may_be_other(start := "".join(held)):
                call.add('"' + escaped(start))
                held = None
        call.add('"' if held is None else self._typed("".join(held), kinds))

    def _value_ends(self) -> Reading[bool]:
        tape, start = self._tape, self._tape.at
        if self._bound:
            return bool((yield from tape.take(self._tags.after_value, tokens=True)))
        if (yield from tape.peek())[:1] not in ("\n", "<"):
            return False
        yield from tape.take(self._pad)
        if (yield from tape.take(self._closer)):
            end = tape.at
            ends = yield from self._follows(self._tags.before_key, *self._ends)
        else:
            tape.at = start
            yield from tape.take("\n")
            end = tape.at
            if (key := (yield from self._key())) is not None:
                ends = key not in self._seen and self._parameters.declares(key)
            elif mark := (yield from tape.take(*self._ends)):
                ends = yield from self._follows(*self._ends[self._ends.index(mark) + 1 :])
            else:
                ends = False
        tape.at = end if ends else start
        return ends

    def _follows(self, *marks: str) -> Reading[bool]:
        """Whether one of the marks comes next, or another call, or the reply's end."""
        tape = self._tape
        yield from tape.blank()
        if (yield from tape.take(*self._openers)):
            yield from tape.blank()
            marks = self._after_opener
        return (yield from tape.sees(*marks)) or not (yield from tape.peek())

    def _typed(self, text: str, kinds: Kinds) -> str:
        other = text not in kinds.listed and kinds.may_be_other(text)
        value = as_json(text.strip(), self._tape) if other else None
        return value or json.dumps(text, ensure_ascii=False)


def _unfinished(text: str, kinds: Kinds) -> str:
    return '"' + escaped(text) if kinds.strings else text


def as_json(text: str, like: Tape) -> str | None:
    """None unless the whole text is one value."""
    tape, copy = like.over(text), Text()
    try:
        next(Copier(tape, copy).value(), None)
    except BrokenError:
        return None
    return "".join(copy) if tape.at == len(text) else None
