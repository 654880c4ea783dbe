"""Keeps a reply within a grammar, through llguidance."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from ntransformer.errors import InputError
from ntransformer.text.tokenizer import Tokenizer

# Given free white space, a model that is unsure fills its whole budget with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammars:
    """Writes the parts of a grammar in llguidance's Lark syntax, and compiles whole ones."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.end_tokens:
            raise InputError("The model has no end token, so a JSON reply could never end.")
        self._tokenizer = tokenizer
        wrapper = TokenizerWrapper(_Vocabulary(tokenizer))
        self._tokens = LLTokenizer(wrapper, eos_token=sorted(tokenizer.end_tokens))
        self._compiled = lru_cache(32)(self._compile)

    def literal(self, text: str) -> str:
        parts = self._tokenizer.split_markers(text)
        return " ".join(f"<[{p}]>" if isinstance(p, int) else json.dumps(p) for p in parts)

    def json(self, schema: Mapping[str, Any], *, lenient: bool = False) -> str:
        """`lenient` passes over keywords that cannot be enforced, which otherwise are refused."""
        layout = _LAYOUT | {"lenient": lenient, "coerce_one_of": lenient}
        return f"%json {json.dumps({**schema, 'x-guidance': layout})}"

    def text_until(self, name: str, end: str) -> str:
        """A rule for any text, and the `end` that closes it."""
        if end in self._tokenizer.markers:
            return f"{name}: /(?s:.*)/ {self.literal(end)}"
        return f"{name}[lazy]: /(?s:.*)/ {json.dumps(end)}"

    def guide(self, grammar: str) -> "Guide":
        return Guide(self._compiled(grammar).deep_copy())

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokens, LLMatcher.grammar_from_lark(grammar), log_level=0)
        if matcher.is_error():
            raise InputError(f"The JSON Schema cannot be used: {_reason(matcher)}. Simplify it.")
        return matcher


class Guide:
    """For one reply: rules out the tokens that cannot come next."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._consumed = 0

    def __call__(self, logits: NDArray[np.float32], drawn: list[int]) -> None:
        matcher = self._after(drawn)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise InputError(f"The JSON Schema could not be kept: {_reason(matcher)}. Simplify it.")
        logits[np.unpackbits(bits, count=len(logits), bitorder="little") == 0] = -np.inf

    def preview(self, drawn: list[int], guessed: list[int], tokens: list[int]) -> list[float]:
        validate = self._after(drawn).validate_tokens
        return [0.0 if validate([*guessed, token]) > len(guessed) else -np.inf for token in tokens]

    def _after(self, drawn: list[int]) -> LLMatcher:
        self._matcher.consume_tokens(drawn[self._consumed :])
        self._consumed = len(drawn)
        return self._matcher


class _Vocabulary:
    """In the form that llguidance asks for. No marker can then appear inside a JSON string."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id, self.bos_token_id = min(tokenizer.end_tokens), tokenizer.bos
        self.tokens = [tokenizer.piece(token) for token in range(tokenizer.size)]
        for text, token in tokenizer.markers.items():
            self.tokens[token] = text.encode(errors="replace")
        self.special_token_ids = sorted(tokenizer.markers.values())

    def __call__(self, text: str) -> list[int]:
        """Text that continues a reply, so SentencePiece must put no space before it."""
        if not isinstance(text, str):
            raise TypeError("llguidance tries bytes first")
        if not self._tokenizer.space_prefix:
            return self._tokenizer.encode_parts([text], add_bos=False)
        lead = len(self._tokenizer.encode_parts(["\x02"], add_bos=False))
        return self._tokenizer.encode_parts(["\x02" + text], add_bos=False)[lead:]


def _reason(matcher: LLMatcher) -> str:
    first = matcher.get_error().partition("\n")[0].rpartition("): ")[2]
    # llguidance goes on to suggest options of its own, which a client cannot set.
    return first.partition(". Enable ")[0].rstrip(".:")[:200]
