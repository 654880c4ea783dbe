"""Reads the calls that begin where the tape stands, in any of a family's shapes."""

import json

from ntransformer.text.replies.forms import ID, NAME, NUMBER, Objects, Shape, Tags, words
from ntransformer.text.replies.kinds import Parameters
from ntransformer.text.replies.literals import BrokenError, Copier, Notation, Text, is_name
from ntransformer.text.replies.outset import Outset
from ntransformer.text.replies.tagged import TaggedArguments, as_json
from ntransformer.text.replies.tape import Reading, Tape
from ntransformer.text.replies.transcript import Call, Transcript

LONGEST_NAME = 128
_ARGUMENTS = ("arguments", "parameters", "args")
_KEYS = ("name", *_ARGUMENTS, "id", "type")
_AMBIGUOUS = 3
"""A reply that is cut this soon after a "<" or "{" was as likely to go on as prose."""


class Calls:
    """A call is told of once its name is known and its first value has begun. What fails before
    that is prose. What fails later is an unfinished call, whose arguments keep the rest of it.
    """

    def __init__(self, tape: Tape, outset: Outset, *, in_thought: bool = False) -> None:
        form = outset.form
        self._tape, self._form, self._tools, self._outset = tape, form, outset.tools, outset
        self._strict = frozenset() if in_thought else outset.strict
        heads = (form.section[0], *(shape.head for shape in form.shapes if not shape.leading))
        self._openers = tuple({words(head)[0]: None for head in heads if head})
        self.starts = frozenset(opener[0] for opener in self._openers)
        self.finished = False
        """Whether all the calls of the last reading were."""

    def read(self, out: Transcript, *, leading: bool = False) -> Reading[bool]:
        """If there are none, the tape stays where it was."""
        tape, before = self._tape, out.calls
        start = end = tape.at
        self.finished, tape.starved = True, False
        yield from tape.take(self._form.section[0])
        last = None
        while shape := (yield from self._one(out, last, leading=leading and not last)):
            last = shape
            yield from self._pass(*words(shape.tail), self._form.section[1])
            end = tape.at
        rest = sum(map(len, tape.items[end : end + _AMBIGUOUS + 1]))
        if tape.starved and tape.cut and (last or self._outset.forced or rest > _AMBIGUOUS):
            end = len(tape.items)  # markup that was cut off is no content
        tape.at = end
        return end > start or out.calls > before

    def _one(self, out: Transcript, last: Shape | None, *, leading: bool) -> Reading[Shape | None]:
        tape = self._tape
        yield from tape.blank()
        start = tape.at
        shapes = [shape for shape in self._form.shapes if leading or not shape.leading]
        if last and isinstance(last.body, Notation) and last.body.keywords:
            shapes += (last._replace(head=f"{mark} {NAME}") for mark in (",", ";", ""))
        for shape in shapes:
            doubtful = shape.doubtful and not (last and isinstance(last.body, Tags))
            call, starved = Call(out), tape.starved
            if (yield from self._head(shape, call, doubtful)):
                if isinstance(shape.body, Objects):
                    found = yield from self._objects(out, shape, doubtful)
                else:
                    found = yield from self.arguments(call, shape)
                if found:
                    return shape
            tape.at = start
            if shape.leading and tape.starved and not starved:
                tape.starved = self._outset.forced or self._begins_with_a_name(start)
        return None

    def _begins_with_a_name(self, start: int) -> bool:
        """Tells a call that has no mark, and was cut off, from an answer in JSON that was."""
        text = "".join("".join(self._tape.items[start : start + 2 * LONGEST_NAME]).split())
        heads = (f'{{"name":"{name}"' for name in self._tools)
        return any(head.startswith(text) or text.startswith(head) for head in heads)

    def _head(self, shape: Shape, call: Call, doubtful: bool) -> Reading[bool]:
        tape, gap, parts = self._tape, "", words(shape.head)
        for word in parts:
            if word == ID:
                call.id = yield from tape.run(is_name, LONGEST_NAME)
            elif word == NUMBER:
                yield from tape.run(str.isdigit, LONGEST_NAME)
            elif word == NAME:
                name = yield from tape.run(is_name, LONGEST_NAME)
                call.name = name if name in self._tools else name.removesuffix(".call")
                # A word that stands apart from the mark before it may be a sentence going on.
                if call.name not in self._tools and (doubtful or gap or not name.strip(".-")):
                    return False
            elif not (yield from tape.take(word)):
                return False
            if word is parts[-1] and not shape.doubtful:
                self.bind(call, shape)
            gap = yield from tape.blank()
        return True

    def bind(self, call: Call, shape: Shape) -> None:
        """Where a grammar takes over, the call is sure from its name on."""
        if call.name in self._strict:
            call.bound = self._tape.at, shape
            call.commit()

    def arguments(self, call: Call, shape: Shape) -> Reading[bool]:
        """Reads them, and ends the call. False if it proves to be none."""
        tape, body = self._tape, shape.body
        try:
            if isinstance(body, Tags):
                parameters = Parameters(self._tools.get(call.name, {}))
                bound = self._outset.bound or call.bound is not None
                marks = words(shape.tail), self._openers, tuple(self._tools)
                yield from TaggedArguments(tape, call, body, parameters, *marks, bound=bound).read()
            elif (yield from self._has_no_arguments(call, shape)):
                call.add("{}")
            elif isinstance(body, Notation):
                yield from Copier(tape, call, body).arguments()
        except BrokenError:
            return (yield from self._break(call, shape))
        call.end(finished=True)
        return True

    def _has_no_arguments(self, call: Call, shape: Shape) -> Reading[bool]:
        """Whether the model has ended the call straight after its head."""
        tape = self._tape
        if shape.doubtful or call.name not in self._tools:
            return False
        if (yield from tape.sees(*words(shape.tail)[-1:], *self._openers)):
            return True
        return not ((yield from tape.peek()) or tape.cut)

    def _objects(self, out: Transcript, shape: Shape, doubtful: bool) -> Reading[bool]:
        """One, a list, or several in a row."""
        tape, end = self._tape, None
        listed = yield from tape.take("[")
        while (yield from self._object(Call(out), shape, doubtful)):
            end = tape.at
            yield from self._pass(",", ";")
        if end is None:
            return False
        tape.at = end
        yield from self._pass("}", ",", ";", "]" if listed else "")
        return True

    def _object(self, call: Call, shape: Shape, doubtful: bool) -> Reading[bool]:
        tape, has_arguments = self._tape, False
        yield from tape.blank()
        if not (yield from tape.take("{")):
            return False
        try:
            while not has_arguments or not call.name:
                yield from self._pass(",")
                yield from tape.blank()
                if call.name and (yield from tape.sees("}")):
                    call.add("{}")
                    break
                key = yield from self._key()
                if key in _ARGUMENTS and not has_arguments:
                    has_arguments = True
                    self.bind(call, shape)
                    yield from self._member_arguments(call)
                elif key == "name":
                    call.name = yield from self._string()
                    if not call.name or (doubtful and call.name not in self._tools):
                        return False
                else:
                    text = yield from self._string()
                    call.id = text if key == "id" else call.id
        except BrokenError:
            return (yield from self._break(call, shape))
        call.end(finished=True)
        end = tape.at
        try:
            while True:
                yield from self._pass(",")
                yield from tape.blank()
                if (yield from tape.take("}")):
                    return True
                yield from self._key()
                yield from self._string()
                end = tape.at
        except BrokenError:
            tape.at = end
            return True

    def _key(self) -> Reading[str]:
        tape = self._tape
        quote = yield from tape.take('"', "'")
        key = yield from tape.take(*_KEYS)
        if key and (yield from tape.take(quote) if quote else tape.sees(":")):
            yield from tape.blank()
            if (yield from tape.take(":")):
                return key
        raise BrokenError

    def _string(self) -> Reading[str]:
        copy = Text()
        yield from self._tape.blank()
        if (yield from self._tape.sees('"', "'")):
            yield from Copier(self._tape, copy).value()
            return str(json.loads("".join(copy)))
        raise BrokenError

    def _member_arguments(self, call: Call) -> Reading[None]:
        tape = self._tape
        yield from tape.blank()
        if (yield from tape.take("null", "None")):
            call.add("{}")
        elif (yield from tape.sees("{")):
            yield from Copier(tape, call).arguments()
        else:
            text = as_json((yield from self._string()).strip() or "{}", tape)
            if text is None or text[0] != "{":
                raise BrokenError
            call.add(text)

    def _break(self, call: Call, shape: Shape) -> Reading[bool]:
        if not call.committed:
            return False
        tape = self._tape
        call.add("" if call.written else "{")
        marks = (*words(shape.tail), self._form.section[1], *self._openers)
        while not (yield from tape.sees(*marks)) and (item := (yield from tape.next())):
            call.add(item)
        call.end(finished=False)
        self.finished = False
        return True

    def _pass(self, *marks: str) -> Reading[None]:
        """Passes any number of the marks, with the white space before each."""
        tape = self._tape
        while True:
            end = tape.at
            yield from tape.blank()
            if not (yield from tape.take(*marks)):
                tape.at = end
                return
