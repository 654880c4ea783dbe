"""Byte-level BPE (GPT-2, Llama 3, Qwen), run by the `tokenizers` library."""

import logging
from functools import cached_property
from importlib import import_module
from types import MappingProxyType
from typing import Any

from ntransformer.errors import InputError, first_line
from ntransformer.text.splitting import Splitting
from ntransformer.text.vocabulary import TAG, Vocabulary, damaged

log = logging.getLogger(__name__)


def _alphabet() -> str:
    """The character that spells each byte: itself if visible, else the next from U+0100."""
    spare = iter(range(0x100, 0x200))
    visible = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
    return "".join(chr(byte if byte in visible else next(spare)) for byte in range(256))


ALPHABET = _alphabet()
_BYTES = MappingProxyType({char: bytes([byte]) for byte, char in enumerate(ALPHABET)})


def _longest(texts: list[str]) -> int:
    return max(map(len, map(str.encode, texts)), default=0)


class BytePairs:
    def __init__(self, vocabulary: Vocabulary, merges: list[str], splitting: Splitting) -> None:
        self._vocabulary = vocabulary
        self._merges = merges
        self._splitting = splitting
        # A byte with no token (SmolLM lacks 21) gets a temporary id. Left out, it would vanish
        # before merging, and its neighbours would merge across the gap.
        missing = [char for char in ALPHABET if char not in vocabulary.ids]
        self._missing = {char: len(vocabulary.texts) + i for i, char in enumerate(missing)}
        tags = (token for text, token in vocabulary.user_defined.items() if TAG.fullmatch(text))
        self._reserved = frozenset((*vocabulary.control.values(), *tags, *self._missing.values()))

    def encode(self, text: str) -> list[int]:
        encoder = self._encoder
        try:
            tokens: list[int] = encoder.encode(text, add_special_tokens=False).ids
        except ValueError as error:  # the regex engine gives up on a run of about a million
            raise InputError(
                "The text cannot be split into words. Shorten its longest run of like characters."
            ) from error
        if self._reserved.isdisjoint(tokens):
            return tokens
        if lost := sum(token >= len(self._vocabulary.texts) for token in tokens):
            log.warning("Left out %d byte(s) of the text that the model has no token for", lost)
        return [part for token in tokens for part in self._as_text(token)]

    def piece(self, text: str) -> bytes:
        return b"".join([_BYTES.get(char) or char.encode(errors="replace") for char in text])

    def _as_text(self, token: int) -> list[int]:
        """Spells out a marker that the merges happened to reach from plain text."""
        if token not in self._reserved:
            return [token]
        texts, ids = self._vocabulary.texts, self._vocabulary.ids
        return [ids[char] for char in texts[token] if char in ids] if token < len(texts) else []

    @cached_property
    def _encoder(self) -> Any:
        """Built at first use: it is most of a tokenizer's cost, and decoding does not need it."""
        # Untyped, since the interfaces of versions 0.x and 1.x differ.
        library: Any = import_module("tokenizers")
        compiles = hasattr(library.Tokenizer, "compile")
        cuts = library.pre_tokenizers
        steps = [cuts.Split(library.Regex(p), "isolated") for p in self._splitting.patterns]
        options = {"ignore_merges": self._splitting.whole_words}
        if compiles:
            options["byte_level"] = True
        else:
            steps.append(cuts.ByteLevel(add_prefix_space=False, use_regex=False))
            # Version 0.23 panics on this fault where it raises on the others.
            if _longest(self._merges) > _longest(self._vocabulary.texts) + 1:
                raise damaged("merges", "holds a pair that is longer than any token")
        try:
            pairs = [tuple(merge.split(" ")) for merge in self._merges]
            model = library.models.BPE(self._vocabulary.ids | self._missing, pairs, **options)
            encoder = library.Tokenizer(model)
            encoder.pre_tokenizer = cuts.Sequence(steps)
            return encoder.compile() if compiles else encoder
        except Exception as error:  # the library raises the base class
            raise damaged("merges", f"does not fit the tokens ({first_line(error)})") from error
