"""The one reader of what a model writes: tokens in, events out."""

from collections import deque
from collections.abc import Sequence

from ntransformer.text.replies.events import CallStart, Content, Event
from ntransformer.text.replies.harmony import HarmonyReply
from ntransformer.text.replies.marked import MarkedReply
from ntransformer.text.replies.outset import Outset
from ntransformer.text.replies.tape import Control, Tag, Tape
from ntransformer.text.replies.transcript import Transcript
from ntransformer.text.stream import TextStream
from ntransformer.text.tokenizer import Tokenizer


class Reader:
    """For a raw completion, all of which is content."""

    def __init__(self, stream: TextStream) -> None:
        self.stream = stream
        self.reasoning_tokens = 0

    @property
    def done(self) -> bool:
        """Whether the text has ended before the model did."""
        return self.stream.stopped

    def push(self, token: int) -> list[Event]:
        return _content(self.stream.push(token))

    def end(self, *, cut: bool) -> list[Event]:
        """`cut` says that a limit has ended the text."""
        return _content(self.stream.flush())


class ReplyReader(Reader):
    """For the reply in a chat. With `one_call`, it ends where a second call would begin."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        outset: Outset,
        stop: Sequence[str] = (),
        *,
        one_call: bool = False,
    ) -> None:
        # The grammars count SentencePiece's space as text, and so does a prefill.
        strip_space = not (outset.prefilled or outset.bound)
        super().__init__(TextStream(tokenizer, stop, strip_space=strip_space))
        self.tape, self.transcript = Tape(tokenizer), Transcript()
        self._tokenizer, self._outset, self._one_call = tokenizer, outset, one_call
        self._enough = False
        self._tags: deque[tuple[int, Tag]] = deque()
        """Those that a stop string may yet take back, each with its place in the text."""
        self._placed, self._unplaced = 0, ""
        self.tape.items += outset.primed
        reply = HarmonyReply if outset.form.channels else MarkedReply
        self._reading = reply(self.tape, self.transcript, outset).read()
        next(self._reading)

    @property
    def done(self) -> bool:
        return self._enough or super().done

    def push(self, token: int) -> list[Event]:
        tokenizer, was_thinking = self._tokenizer, self.transcript.thinking
        text = self.stream.push(token)
        name = tokenizer.piece(token, special=True).decode(errors="replace")
        if name in tokenizer.tags:
            self._tags.append((self.stream.length - len(name), Tag(name)))
        elif name and not tokenizer.piece(token) and name != self.stream.stop:
            self._tags.append((self.stream.length, Control(name)))
        self._place(text)
        events = self._read()
        self.reasoning_tokens += was_thinking and self.transcript.thinking
        return events

    def end(self, *, cut: bool) -> list[Event]:
        self._place(self.stream.flush())
        stop = self.stream.stop
        closes = any(stop == s.tail.split("\n")[-1] for s in self._outset.form.shapes if s.tail)
        self.tape.ended, self.tape.cut = True, not closes if stop else cut
        return self._read()

    def _place(self, text: str) -> None:
        """Puts settled text on the tape, and its markers as the tokens that they were."""
        items, tags, text, at = self.tape.items, self._tags, self._unplaced + text, 0
        settled = len(text)
        while tags and (start := tags[0][0] - self._placed) <= len(text):
            tag = tags[0][1]
            end = start if isinstance(tag, Control) else start + len(tag)
            if end > len(text):
                settled = start  # a stop string begins inside it, or may
                break
            items += (*text[at:start], tag)
            at = end
            tags.popleft()
        items += text[at:settled]
        self._placed, self._unplaced = self._placed + settled, text[settled:]

    def _read(self) -> list[Event]:
        next(self._reading, None)
        events = [] if self._enough else self.transcript.drain()
        if self._one_call:
            for at, event in enumerate(events):
                if isinstance(event, CallStart) and event.index:
                    self._enough = True
                    return events[:at]
        return events


def _content(text: str) -> list[Event]:
    return [Content(text)] if text else []
