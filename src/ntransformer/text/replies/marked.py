"""Reads a reply in which marks set a thought and calls apart from the content."""

from functools import partial

from ntransformer.text.replies.calls import Calls
from ntransformer.text.replies.events import Content, Reasoning
from ntransformer.text.replies.outset import Outset
from ntransformer.text.replies.tape import Reading, Tag, Tape
from ntransformer.text.replies.transcript import Transcript


class MarkedReply:
    """White space beside a mark is the template's, and is dropped."""

    def __init__(self, tape: Tape, out: Transcript, outset: Outset) -> None:
        self._tape, self._out, self._outset = tape, out, outset
        self._thought = outset.form.thought

    def read(self) -> Reading[None]:
        tape, outset = self._tape, self._outset
        begun = outset.stage == "answer" and (outset.prefilled or outset.bound)
        after_mark = outset.stage == "thinking" or outset.after_closer
        if outset.stage == "thinking":
            yield from self._think(by_token=True, spoken=outset.prefilled)
        while not (begun or (outset.bound and after_mark)):
            start = tape.at
            yield from tape.blank()
            mark = tape.at
            if (yield from tape.take(self._thought.opener)):
                yield from self._think(by_token=isinstance(tape.items[mark], Tag), spoken=False)
            elif not (after_mark and (yield from tape.take(self._thought.closer, tokens=True))):
                tape.at = start
                break
            after_mark = True
        if after_mark:
            yield from self._pass_gap()
        yield from self._answer()

    def _pass_gap(self) -> Reading[None]:
        tape = self._tape
        if self._outset.bound:
            yield from tape.run("\n".__eq__, 2)
        elif "\n" in (gap := (yield from tape.blank())):
            tape.at -= len(gap.rpartition("\n")[2])  # the first line keeps its indent

    def _think(self, *, by_token: bool, spoken: bool) -> Reading[None]:
        """A thought that a token has opened ends only by a token, so it can quote its closer.

        Models sometimes call a tool before they have closed the thought. Whole calls that are the
        last thing in the reply are taken as meant. SmolLM3 also answers there, and ends its turn.
        """
        tape, out, closer = self._tape, self._out, self._thought.closer
        calls = Calls(tape, self._outset, in_thought=True)
        starts = calls.starts if self._outset.tools and not self._outset.bound else ()
        out.thinking = True
        if not spoken:
            yield from tape.blank()
        held, held_from, held_to = None, tape.at, tape.at
        first, has_markup = tape.at, False
        while True:
            start = tape.at
            yield from tape.blank()
            closed = yield from tape.take(closer, tokens=by_token)
            if closed or not (yield from tape.peek()):
                break
            if held:
                out.say(Reasoning, tape.prose(held_from, held_to))
                held = None
            if tape.items[tape.at][0] in starts:
                tape.fence, aside = partial(tape.sees, closer, tokens=by_token), Transcript()
                found = yield from calls.read(aside)
                tape.fence, has_markup = None, has_markup or found
                if found and aside.calls and calls.finished:
                    held, held_from, held_to = aside, start, tape.at
                    continue
                if found:
                    out.say(Reasoning, tape.prose(start))
                    continue
            tape.at += 1
            out.say(Reasoning, tape.prose(start))
        out.thinking = False
        if held:
            end = tape.at
            yield from tape.blank()
            if (yield from tape.peek()) or tape.cut:
                out.say(Reasoning, tape.prose(held_from, held_to))
                tape.at = end
            else:
                out.tell(*held.drain())
        elif not (closed or has_markup or tape.cut):
            out.say(Content, tape.prose(first, start))

    def _answer(self) -> Reading[None]:
        tape, out, calls = self._tape, self._out, Calls(self._tape, self._outset)
        spoken, called, parting = self._outset.prefilled, False, ""
        if primed := self._outset.primed:
            if self._outset.tools and (yield from calls.read(out)):
                called = True
            else:
                yield from tape.take(primed + self._outset.form.before_answer, primed)
        if not self._outset.tools:
            while (yield from tape.next()):
                out.say(Content, tape.prose(tape.at - 1))
            return
        may_call = True
        while True:
            gap = yield from tape.blank()
            if not (item := (yield from tape.peek())):
                out.say(Content, "" if called else gap)
                return
            leading = not spoken or self._outset.bound
            possible = may_call and (leading or item[0] in calls.starts)
            if possible and (yield from calls.read(out, leading=leading)):
                called, parting = True, parting or gap
                continue
            tape.at += 1
            if text := tape.prose(tape.at - 1):
                if called:
                    gap = (gap or parting) if spoken else ""
                spoken, called, parting = True, False, ""
                # Under a schema, markup in the answer is part of a string.
                may_call = not self._outset.bound
            out.say(Content, "" if called else gap + text)
