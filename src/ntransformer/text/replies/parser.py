"""Sorts a reply, as it arrives, into reasoning, content and tool calls."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from ntransformer.text.reply_forms import Call, Form, Tools


class Text(NamedTuple):
    field: Literal["content", "reasoning_content"]
    text: str


class ReplyParser:
    """The parts are the same however the text is cut. What fails to be a call stays content.

    White space beside a mark is dropped. `thinking` says that the prompt has opened the reasoning.
    """

    def __init__(self, form: Form, tools: Tools, *, thinking: bool = False) -> None:
        self._form, self._tools = form, tools
        self._state = "thought" if thinking else "content"
        self._held = ""
        self._after_mark = thinking
        self._spoken = False
        self._opening = ""
        """Of the call under way, with the white space before it."""

    def push(self, text: str, *, final: bool = False) -> list[Text | Call]:
        self._held += text
        parts: list[Text | Call] = []
        while True:
            state = (self._state, self._held)
            step = {"thought": self._thought, "call": self._call}.get(self._state, self._content)
            parts += (part for part in step(final) if isinstance(part, Call) or part.text)
            if state == (self._state, self._held):
                return parts

    def _thought(self, final: bool) -> Iterator[Text]:
        text, mark = self._take([self._form.thought[1]], final)
        yield Text("reasoning_content", text)
        if mark:
            self._state = "content"

    def _content(self, final: bool) -> Iterator[Text]:
        form = self._form
        if not self._spoken:
            start = self._held.lstrip()
            leading = form.leading if self._tools else ()
            if start.startswith(form.thought[0]):
                self._held = start.removeprefix(form.thought[0])
                self._state, self._after_mark = "thought", True
                return
            if start.startswith(leading):
                self._state, self._opening = "call", ""
                return
            if not final and any(mark.startswith(start) for mark in (form.thought[0], *leading)):
                return
        text, mark = self._take([*form.skipped, *(form.openers if self._tools else ())], final)
        self._spoken |= bool(text)
        yield Text("content", text)
        if mark.lstrip() in form.openers:
            self._state, self._opening = "call", mark

    def _call(self, final: bool) -> Iterator[Text | Call]:
        closer = self._form.closer
        ends = [] if closer is None else list(_places(self._held, closer))
        # The closer may also stand inside an argument, so a call that fails may yet go on.
        for end in ends + [len(self._held)] * final:
            if calls := self._read(self._held[:end]):
                yield from calls
                rest = self._held[end:]
                self._held = rest if closer in self._form.openers else rest[len(closer or "") :]
                self._state, self._after_mark = "content", True
                return
        if final:
            yield Text("content", self._opening + self._held)
            self._state, self._held = "content", ""

    def _read(self, text: str) -> list[Call]:
        try:
            calls = self._form.read(text, self._tools)
        except (ValueError, RecursionError):
            return []
        # With no mark before it, only a known name tells a call from an answer in JSON.
        return calls if self._opening or all(call.name in self._tools for call in calls) else []

    def _take(self, marks: list[str], final: bool) -> tuple[str, str]:
        """The text that is settled, and the mark that follows it, if any has come."""
        held = self._held.lstrip() if self._after_mark else self._held
        if found := [(at, mark) for mark in marks if (at := held.find(mark)) >= 0]:
            at, mark = min(found)
            text, end = held[:at].rstrip(), at + len(mark)
            self._held, self._after_mark = held[end:], True
            return text, held[len(text) : end]
        text = held if final or not marks else held[: _start_of_any(marks, held)].rstrip()
        self._held = held[len(text) :]
        self._after_mark &= not text
        return text, ""


def _start_of_any(marks: Iterable[str], text: str) -> int:
    """Where the text's end could be the beginning of a mark."""
    starts = (
        len(text) - size
        for mark in marks
        for size in range(1, len(mark))
        if text.endswith(mark[:size])
    )
    return min(starts, default=len(text))


def _places(text: str, mark: str) -> Iterator[int]:
    at = -1
    while (at := text.find(mark, at + 1)) >= 0:
        yield at
