"""Text from tokens as they arrive, in whole characters, up to a stop string."""

import codecs
from collections.abc import Sequence

from ntransformer.errors import InputError
from ntransformer.text.tokenizer import Tokenizer


class TextStream:
    """The pieces from `push` and a last `flush` join to what `Tokenizer.decode` gives with the
    same keywords, cut before the first stop string.

    By default the tokens continue a prompt, so a leading space is kept. A chat reply passes
    `strip_space=True` to drop the space that SentencePiece puts before a text.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        *,
        strip_space: bool = False,
        special: bool = False,
    ) -> None:
        stops = [stop] if isinstance(stop, str) else stop
        if not isinstance(stops, Sequence) or not all(isinstance(text, str) for text in stops):
            raise InputError("stop must be a string or a list of strings.")
        self._tokenizer = tokenizer
        self._stops = [text for text in stops if text]
        self._special = special
        self._strip_space = strip_space and tokenizer.space_prefix
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stop: str | None = None
        """The stop string that has ended the stream."""
        self.length = 0
        """Of all the text decoded so far, be it settled or not."""
        self.settled = 0

    @property
    def stopped(self) -> bool:
        return self.stop is not None

    @property
    def between_characters(self) -> bool:
        return not self._decoder.getstate()[0]

    def push(self, token: int) -> str:
        """The text that this token settles, which may be none."""
        if self.stopped:
            return ""
        data = self._tokenizer.piece(token, special=self._special)
        # A control token prints nothing, yet may be named as a stop.
        if not data and (name := self._name(token)) in self._stops:
            text = self.flush()
            self.stop = self.stop or name
            return text
        if data and self._strip_space:
            data, self._strip_space = data.removeprefix(b" "), False
        return self._release(self._decoder.decode(data), final=False)

    def flush(self) -> str:
        """Ends the stream, and gives what was held back in case it began a stop string."""
        if self.stopped:
            return ""
        return self._release(self._decoder.decode(b"", final=True), final=True)

    def _name(self, token: int) -> str:
        return self._tokenizer.piece(token, special=True).decode(errors="replace")

    def _release(self, new: str, *, final: bool) -> str:
        text = self._held + new
        self.length += len(new)
        found = [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            at, self.stop = min(found)
            self.settled += at
            return text[:at]
        settled = len(text) if final else self._start_of_possible_stop(text)
        self._held = text[settled:]
        self.settled += settled
        return text[:settled]

    def _start_of_possible_stop(self, text: str) -> int:
        for at in range(len(text)):
            if any(stop.startswith(text[at:]) for stop in self._stops):
                return at
        return len(text)
