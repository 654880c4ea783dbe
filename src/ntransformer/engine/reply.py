"""A generation's steps, as the events and the result that Python's callers get."""

from dataclasses import replace

from ntransformer.engine.generation import Delta, Generation
from ntransformer.engine.result import Result, ScoredToken
from ntransformer.text.replies import events as read
from ntransformer.text.replies.events import CallEnd, Content, Reasoning, ToolCall, gather
from ntransformer.text.tokenizer import Tokenizer

Event = Reasoning | Content | ToolCall | ScoredToken | Result


class Reply:
    def __init__(self, generation: Generation, tokenizer: Tokenizer) -> None:
        self.generation, self._tokenizer = generation, tokenizer
        self._call: list[read.Event] = []
        self._scores: list[ScoredToken] = []

    def absorb(self, delta: Delta) -> list[Event]:
        """A call comes whole, once it has ended."""
        events: list[Event] = []
        for event in delta.events:
            if isinstance(event, Reasoning | Content):
                events.append(event)
                continue
            self._call.append(event)
            if isinstance(event, CallEnd):
                events += gather(self._call)[2]
                self._call.clear()
        scores = [
            self._scored(each.token, each.logprob, [self._scored(*b, []) for b in each.best])
            for each in delta.scores
        ]
        self._scores += scores
        return [*events, *scores]

    def result(self) -> Result:
        return replace(self.generation.result(), logprobs=self._scores)

    def _scored(self, token: int, logprob: float, top: list[ScoredToken]) -> ScoredToken:
        text = self._tokenizer.piece(token, special=True).decode(errors="replace")
        return ScoredToken(token, text, logprob, top)
