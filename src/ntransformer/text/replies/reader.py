"""Turns the text of a reply into events."""

import json

from ntransformer.text.replies import events
from ntransformer.text.replies.parser import ReplyParser, Text


class Reader:
    def __init__(self, parser: ReplyParser, *, one_call: bool) -> None:
        self._parser, self._one_call, self._calls = parser, one_call, 0

    def push(self, text: str, *, final: bool) -> list[events.Event]:
        told: list[events.Event] = []
        for part in self._parser.push(text, final=final):
            if isinstance(part, Text):
                kind = events.Content if part.field == "content" else events.Reasoning
                told.append(kind(part.text))
            elif not (self._one_call and self._calls):
                told += (
                    events.CallStart(self._calls, events.call_id(), part.name),
                    events.Arguments(self._calls, json.dumps(part.arguments, ensure_ascii=False)),
                    events.CallEnd(self._calls),
                )
                self._calls += 1
        return told
