"""Reads a reply of several messages, each under a header that names a channel or a recipient."""

import re
from dataclasses import replace

from ntransformer.text.replies.calls import Calls
from ntransformer.text.replies.events import Content, Reasoning
from ntransformer.text.replies.outset import Outset
from ntransformer.text.replies.tape import Reading, Tape
from ntransformer.text.replies.transcript import Call, Kind, Transcript

_START, _CHANNEL = "<|start|>", "<|channel|>"
_LONGEST_HEADER, _MOST_MARKS = 256, 5


class HarmonyReply:
    """The template adds no white space, so none is dropped."""

    def __init__(self, tape: Tape, out: Transcript, outset: Outset) -> None:
        self._tape, self._out, self._outset = tape, out, outset
        form = outset.form
        assert form.channels
        self._channels = form.channels
        inner = replace(form, shapes=form.channels.within or form.shapes)
        self._calls = Calls(tape, replace(outset, form=inner))
        self._spoken: set[Kind] = set()

    def read(self) -> Reading[None]:
        tape, stage = self._tape, self._outset.stage
        if stage != "open":
            yield from self._body(Reasoning if stage == "thinking" else Content)
        while (yield from tape.peek()):
            header = yield from self._header()
            thinks = re.search(self._channels.thinking, header)
            if not self._channels.within:
                yield from self._call(header)
            elif self._outset.tools and not thinks and re.search(self._channels.invoking, header):
                yield from self._marked_calls()
            yield from self._body(Reasoning if thinks else Content)

    def _header(self) -> Reading[str]:
        """Empty if the model has written none."""
        tape, start, bodies = self._tape, self._tape.at, self._channels.bodies
        tape.starved = False
        yield from tape.blank()
        if (yield from tape.sees(*self._channels.starts, *bodies, "to=")):
            marks = 0
            while not (yield from tape.take(*bodies)):
                if (yield from self._ends()) or not (item := (yield from tape.next())):
                    break
                marks += item[0] == "<"
                if marks > _MOST_MARKS or tape.at - start > _LONGEST_HEADER:
                    break
            else:
                return "".join(tape.items[start : tape.at])
        if tape.starved and tape.cut:
            tape.at = len(tape.items)
            return ""
        # With no end to the header, the text follows the role or the channel.
        tape.at = start
        if (yield from tape.take(_START)):
            yield from tape.take("assistant")
        elif _START not in self._channels.starts:
            yield from tape.take(*self._channels.starts)
        if (yield from tape.take(_CHANNEL)):
            yield from tape.take("analysis", "commentary", "final")
        return "".join(tape.items[start : tape.at])

    def _call(self, header: str) -> Reading[None]:
        """Whatever is no call is left to be read as its channel's text."""
        tape, start, shape = self._tape, self._tape.at, self._outset.form.shapes[0]
        recipient = re.search(r"to=(?:functions\.)?([\w.-]+)", header)
        if not (self._outset.tools and recipient) or recipient[0] in ("to=assistant", "to=user"):
            return
        call = Call(self._out, recipient[1])
        self._calls.bind(call, shape)
        tape.fence, tape.starved = self._ends, False
        yield from tape.blank()
        if (yield from self._calls.arguments(call, shape)):
            yield from tape.blank()
        else:
            tape.at = len(tape.items) if tape.starved and tape.cut else start
        tape.fence = None

    def _marked_calls(self) -> Reading[None]:
        """The markup names the function again, so the header's recipient is not needed."""
        tape = self._tape
        tape.fence = self._ends
        if (yield from self._calls.read(self._out)):
            yield from tape.blank()
        tape.fence = None

    def _ends(self) -> Reading[bool]:
        return self._tape.sees(*self._channels.ends)

    def _body(self, kind: Kind) -> Reading[None]:
        tape, out, channels = self._tape, self._out, self._channels
        out.thinking = kind is Reasoning
        gap = "\n" if kind in self._spoken else ""
        verbatim = kind is Content and self._outset.bound and not self._outset.forced
        while verbatim or not (
            (yield from tape.take(*channels.ends)) or (yield from tape.sees(*channels.starts))
        ):
            if not (yield from tape.next()):
                break
            if text := tape.prose(tape.at - 1):
                out.say(kind, gap + text)
                self._spoken.add(kind)
                gap = ""
        out.thinking = False
