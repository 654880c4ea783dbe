"""SentencePiece BPE (Llama 2, Mistral): the adjacent pair with the best score merges first.

`tokenizers` wants a ranked list of merges. A GGUF has only scores, and equal scores go to the
leftmost pair, which no ranking expresses; so the merging is done here.
"""

import heapq
import re
from functools import cached_property

from ntransformer.text.vocabulary import TAG, Vocabulary

SPACE = "▁"
_WORD_START = re.compile(f"(?<=[^{SPACE}])(?={SPACE})")


class SentencePieces:
    def __init__(self, vocabulary: Vocabulary, scores: list[float], space_prefix: bool) -> None:
        self._vocabulary = vocabulary
        self._scores = scores
        self._prefix = SPACE if space_prefix else ""
        self._ids = dict(vocabulary.ids)
        for marker in (*vocabulary.control, *filter(TAG.fullmatch, vocabulary.user_defined)):
            self._ids.pop(marker, None)

    def encode(self, text: str) -> list[int]:
        text = self._prefix + text.replace(" ", SPACE)
        words = [text] if self._has_phrases else _WORD_START.split(text)
        encoded = {word: self._encode_word(word) for word in set(words)}
        return [token for word in words for token in encoded[word]]

    def piece(self, text: str) -> bytes:
        return text.replace(SPACE, " ").encode(errors="replace")

    @cached_property
    def _has_phrases(self) -> bool:
        """Whether any token spans two words. If none does, each word can be merged alone."""
        return any(SPACE in text.lstrip(SPACE) for text in self._ids)

    def _encode_word(self, word: str) -> list[int]:
        tokens = []
        for symbol in self._merge(word):
            token = self._ids.get(symbol)
            tokens += self._fallback(symbol) if token is None else [token]
        return tokens

    def _merge(self, word: str) -> list[str]:
        # Symbols are spans of the word: `ends` maps a start to its end, and `starts` back.
        ends = {i: i + 1 for i in range(len(word))}
        starts = {i + 1: i for i in range(len(word))}
        pairs: list[tuple[float, int, int, int]] = []

        def offer(middle: int) -> None:
            if middle in starts and middle in ends:
                start, end = starts[middle], ends[middle]
                token = self._ids.get(word[start:end])
                if token is not None:
                    heapq.heappush(pairs, (-self._scores[token], start, middle, end))

        for middle in range(1, len(word)):
            offer(middle)
        while pairs:
            _, start, middle, end = heapq.heappop(pairs)
            if ends.get(start) == middle and ends.get(middle) == end:
                del ends[middle], starts[middle]
                ends[start], starts[end] = end, start
                offer(start)
                offer(end)
        return [word[start:end] for start, end in ends.items()]

    def _fallback(self, character: str) -> list[int]:
        """A character with no token is spelled in bytes or, failing that, is unknown."""
        names = [f"<0x{byte:02X}>" for byte in character.encode()]
        if all(name in self._ids for name in names):
            return [self._ids[name] for name in names]
        unknown = self._vocabulary.roles.get("unknown")
        return [] if unknown is None else [unknown]
