"""Refuses a text that is far too long for the context, at a cost that the context bounds."""

from collections.abc import Sequence

from ntransformer.errors import ContextError
from ntransformer.text.tokenizer import Tokenizer

_CHARACTERS_A_TOKEN = 8
"""About twice the usual. Up to this a text is simply tokenized, so that an error has its count."""
_PIECE = 1 << 15
_TOKENS_A_CUT = 16
"""More than a cut inside a word or a marker adds."""


def check_length(tokenizer: Tokenizer, texts: Sequence[str], context: int) -> None:
    """A long text can still be few tokens, so its pieces are counted until they pass the limit."""
    characters = sum(map(len, texts))
    if characters <= _CHARACTERS_A_TOKEN * context + _PIECE:
        return
    tokens = 0
    for text in texts:
        for start in range(0, len(text), _PIECE):
            count = len(tokenizer.encode(text[start : start + _PIECE], special=True, add_bos=False))
            tokens += max(count - _TOKENS_A_CUT, 0)
            if tokens > context:
                raise ContextError(
                    f"The prompt has over {tokens} tokens and the context holds {context}, which "
                    f"is too few. Shorten its {characters:,} characters or raise --ctx-size.",
                    tokens=tokens,
                    context=context,
                )
