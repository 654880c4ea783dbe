"""Grammars for replies, which llguidance compiles."""

import json
import re
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ntransformer.errors import InputError
from ntransformer.text.gbnf import gbnf_to_lark
from ntransformer.text.grammar_trial import MAX_SYMBOLS, trial
from ntransformer.text.guide import Check, Guide, reason
from ntransformer.text.patterns import ANY_TEXT, escaped
from ntransformer.text.schema import Schema
from ntransformer.text.tokenizer import Tokenizer, check_unicode

# All but the first two bound the time of one token, or the memory of one reply.
_LIMITS = LLParserLimits(
    max_grammar_size=MAX_SYMBOLS,
    initial_lexer_fuel=10 * MAX_SYMBOLS,
    max_items_in_row=20_000,
    step_max_items=500_000,
    step_lexer_fuel=1_000_000,
    verbose_errors=False,
)
_TITLE = re.compile(r'%json \{"title": ("(?:[^"\\]|\\.)*")')


class Grammars:
    """Writes the parts of a grammar in llguidance's Lark syntax, and compiles whole ones."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.end_tokens:
            raise InputError("The model has no end token, so a JSON reply could never end.")
        self._tokenizer = tokenizer
        vocabulary = _Vocabulary(tokenizer)
        ends = sorted(tokenizer.end_tokens)
        self._tokens = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=ends)
        self._blank = np.array([piece.isspace() for piece in vocabulary.tokens])
        self._compiled = lru_cache(16)(self._compile)

    def literal(self, text: str) -> str:
        parts = self._tokenizer.split_markers(text)
        return " ".join(f"<[{p}]>" if isinstance(p, int) else _quoted(p) for p in parts)

    def json(self, schema: Schema) -> str:
        """It may allow more than the schema does, so give `guide` a check."""
        return f"%json {schema.for_grammar}"

    def bare(self, schema: Schema, end: str) -> str:
        """A value between tags, where a string has no quotes, and the `end` that closes it."""
        if "string" not in schema.kinds:
            return f"{self.json(schema)} {self.literal(end)}"
        strings = schema.strings()
        text = f"{strings or f'/{ANY_TEXT}/'} & ~/{ANY_TEXT}{escaped(end.strip())}{ANY_TEXT}/"
        # Lexemes are greedy, so one that ended before its closing text would swallow that.
        first = self._tokenizer.split_markers(end)[0]
        closing = first if isinstance(first, str) else ""
        rules = f"start: TEXT\nTEXT: ({text}) {self.literal(closing)}"
        string = f"%lark {{\n{rules}\n}} {self.literal(end.removeprefix(closing))}"
        if strings is None or schema.kinds == {"string"}:
            return string
        return f"({string} | {self.bare(schema.without_strings(), end)})"

    def gbnf(self, text: str) -> str:
        return f"%lark {{\n{gbnf_to_lark(text, self._tokenizer)}\n}}"

    def text_until(self, name: str, end: str) -> str:
        """A rule for any text, and the `end` that closes it."""
        if end in self._tokenizer.markers:
            return f"{name}: /{ANY_TEXT}/ {self.literal(end)}"
        return f"{name}[lazy]: /{ANY_TEXT}/ {_quoted(end)}"

    def guide(self, grammar: str, check: Check | None = None) -> Guide:
        return Guide(self._compiled(grammar), self._tokenizer, self._blank, check)

    def json_guide(self, schema: Schema) -> Guide:
        """For a text that is one JSON value and nothing else."""

        def check(drawn: list[int]) -> None:
            schema.check(self._tokenizer.decode(drawn))

        return self.guide(f"start: {self.json(schema)}", check)

    def _compile(self, grammar: str) -> LLMatcher:
        check_unicode(grammar)
        if not (fault := trial(grammar)):
            matcher = LLMatcher(self._tokens, grammar, log_level=0, limits=_LIMITS)
            if not (fault := matcher.get_error()):
                return matcher
        raise InputError(f"{_subject(grammar, fault)} cannot be used: {reason(fault)}. Change it.")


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


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _subject(grammar: str, fault: str) -> str:
    """The schema that the fault lies in, where it can be told."""
    titles = set(_TITLE.findall(grammar))
    if place := re.match(r"at (\d+)\((\d+)\)", fault):
        line = grammar.split("\n")[int(place[1]) - 1].encode()[int(place[2]) - 1 :]
        if found := _TITLE.match(line.decode(errors="replace")):
            titles = {found[1]}
    if len(titles) == 1:
        return str(json.loads(titles.pop()))
    return "The tools' schemas" if titles else "The grammar"
