"""SentencePiece BPE (Llama 2, Mistral): the adjacent pair with the best score merges first.

`tokenizers` wants a ranked list of merges. A GGUF has only scores, and equal scores go to the
leftmost pair, which no ranking expresses; so the merging is done here.
"""

import heapq
import re
from functools import cached_property

from ntransformer.text.vocabulary import TAG, Vocabulary

SPACE = "▁"
_LINE_OR_BREAKS = re.compile(r"[^\n]+|\n+")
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

    def _rank(self, left: str, right: str) -> float | None:
        """The lowest merges first, and None never."""
        token = self._ids.get(left + right)
        return None if token is None else -self._scores[token]

    def _merge(self, word: str) -> list[str]:
        # Symbols are spans of the word: `ends` maps a start to its end, and `starts` back.
        ends = {i: i + 1 for i in range(len(word))}
        starts = {i + 1: i for i in range(len(word))}
        pairs: list[tuple[float, int, int, int]] = []

        def offer(middle: int) -> None:
            if middle in starts and middle in ends:
                start, end = starts[middle], ends[middle]
                rank = self._rank(word[start:middle], word[middle:end])
                if rank is not None:
                    heapq.heappush(pairs, (rank, start, middle, end))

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


class RankedPieces(SentencePieces):
    """Gemma 4's: the same pieces, merged in the order of a list, and never across a line's end."""

    def __init__(self, vocabulary: Vocabulary, merges: list[str]) -> None:
        super().__init__(vocabulary, [], space_prefix=False)
        self._merges = merges

    def encode(self, text: str) -> list[int]:
        words = _LINE_OR_BREAKS.findall(text.replace(" ", SPACE))
        encoded = {word: self._encode_word(word) for word in set(words)}
        return [token for word in words for token in encoded[word]]

    @cached_property
    def _ranks(self) -> dict[str, int]:
        return {merge: rank for rank, merge in reversed(list(enumerate(self._merges)))}

    def _merge(self, word: str) -> list[str]:
        return [word] if word[0] == "\n" and word in self._ids else super()._merge(word)

    def _rank(self, left: str, right: str) -> float | None:
        return self._ranks.get(f"{left} {right}") if left + right in self._ids else None
