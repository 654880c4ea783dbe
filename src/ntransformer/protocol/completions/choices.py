"""One answer, in the shape of a chat completion or of a text completion."""

from typing import Protocol

from ntransformer.engine.generation import Delta, Generation
from ntransformer.engine.logprobs import Logprob
from ntransformer.protocol.bodies import Json
from ntransformer.protocol.scores import scored, token_name
from ntransformer.text.replies.events import Arguments, CallStart, Content, Reasoning
from ntransformer.text.stream import TextStream
from ntransformer.text.tokenizer import Tokenizer


class Choice(Protocol):
    generation: Generation

    def opening(self) -> list[Json]:
        """What a stream says before there is any token."""

    def absorb(self, delta: Delta) -> list[Json]:
        """The same news, as a stream gives it."""

    def whole(self) -> Json: ...


class ChatChoice:
    def __init__(
        self,
        index: int,
        generation: Generation,
        tokenizer: Tokenizer,
        *,
        scored: bool,
    ) -> None:
        self.generation = generation
        self._index, self._tokenizer, self._scored = index, tokenizer, scored
        self._scores: list[Json] = []
        self._reason: str | None = None

    def opening(self) -> list[Json]:
        return [self._chunk({"role": "assistant", "content": ""})]

    def absorb(self, delta: Delta) -> list[Json]:
        chunks = []
        for event in delta.events:
            match event:
                case Content(text):
                    chunks.append(self._chunk({"content": text}))
                case Reasoning(text):
                    chunks.append(self._chunk({"reasoning_content": text}))
                case CallStart(index, id, name):
                    chunks.append(
                        self._chunk({"tool_calls": [{"index": index, **_call(id, name, "")}]})
                    )
                case Arguments(index, text):
                    more = {"index": index, "function": {"arguments": text}}
                    chunks.append(self._chunk({"tool_calls": [more]}))
        if delta.scores:
            scores = [scored(self._tokenizer, each) for each in delta.scores]
            self._scores += scores
            chunks = chunks or [self._chunk({"content": ""})]
            chunks[-1]["logprobs"] = {"content": scores, "refusal": None}
        if reason := delta.finish_reason:
            result = self.generation.result()
            calls = result.tool_calls
            called = calls and (calls[-1].finished or result.stop_string is None)
            self._reason = "tool_calls" if called and reason == "stop" else reason
            chunks.append(self._chunk({}) | {"finish_reason": self._reason})
        return chunks

    def whole(self) -> Json:
        result = self.generation.result()
        content, reasoning = result.text, result.reasoning
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls := [_call(call.id, call.name, call.arguments) for call in result.tool_calls]:
            message |= {"content": content or None, "tool_calls": calls}
        return {
            "index": self._index,
            "message": message,
            "logprobs": {"content": self._scores, "refusal": None} if self._scored else None,
            "finish_reason": self._reason,
        }

    def _chunk(self, delta: Json) -> Json:
        return {"index": self._index, "delta": delta, "logprobs": None, "finish_reason": None}


class TextChoice:
    """`echo` is the prompt, as it was given, if the answer is to begin with it."""

    def __init__(
        self,
        index: int,
        generation: Generation,
        tokenizer: Tokenizer,
        *,
        scored: bool,
        echo: str | list[int] | None,
    ) -> None:
        self.generation = generation
        self._index, self._tokenizer, self._scored, self._echo = index, tokenizer, scored, echo
        self._echoed = 0
        self._chunks: list[Json] = []

    def opening(self) -> list[Json]:
        return []

    def absorb(self, delta: Delta) -> list[Json]:
        chunks, scores = [], delta.scores
        if self._echo is not None and delta.past_prompt:
            chunks.append(self._prompt(self._echo))
            self._echo, self._echoed = None, len(chunks[0]["text"])
        # Evaluation harnesses count on a score for each token drawn, an end token too.
        if delta.finish_reason and self.generation.end_score:
            scores = [*scores, self.generation.end_score]
        if delta.text or scores or delta.finish_reason:
            offsets = [self._echoed + score.offset for score in scores]
            chunks.append(self._chunk(delta.text, scores, offsets, delta.finish_reason))
        self._chunks += chunks
        return chunks

    def whole(self) -> Json:
        text = "".join(chunk["text"] for chunk in self._chunks)
        whole = self._chunk(text, [], [], self._chunks[-1]["finish_reason"])
        for key, values in (whole["logprobs"] or {}).items():
            values += (value for chunk in self._chunks for value in chunk["logprobs"][key])
        return whole

    def _prompt(self, given: str | list[int]) -> Json:
        tokenizer, tokens = self._tokenizer, self.generation.sequence.request.prompt
        first = token_name(tokenizer.piece(tokens[0], special=True))
        unwritten = isinstance(given, str) and tokens[0] in (tokenizer.bos, tokenizer.eos)
        unwritten = unwritten and not str(given).startswith(first)
        stream = TextStream(tokenizer, special=True, strip_space=isinstance(given, str))
        offsets, pieces = [0] * unwritten, []
        for token in tokens[unwritten:]:
            offsets.append(stream.length)
            pieces.append(stream.push(token))
        text = given if isinstance(given, str) else "".join(pieces) + stream.flush()
        chunk = self._chunk(text, self.generation.prompt_scores, offsets, None)
        if self._scored:
            for key, value in ("tokens", first), ("token_logprobs", None), ("top_logprobs", None):
                chunk["logprobs"][key].insert(0, value)
        return chunk

    def _chunk(
        self, text: str, scores: list[Logprob], offsets: list[int], reason: str | None
    ) -> Json:
        def name(token: int) -> str:
            return token_name(self._tokenizer.piece(token, special=True))

        def best(score: Logprob) -> dict[str, float]:
            named: dict[str, float] = {}
            for token, logprob in (*score.best, (score.token, score.logprob)):
                named.setdefault(name(token), logprob)
            return named

        logprobs = None
        if self._scored:
            logprobs = {
                "tokens": [name(score.token) for score in scores],
                "token_logprobs": [score.logprob for score in scores],
                "top_logprobs": list(map(best, scores)),
                "text_offset": offsets,
            }
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": reason}


def _call(id: str, name: str, arguments: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
