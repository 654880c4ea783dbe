"""Text to token ids and back, with the vocabulary that a GGUF carries."""

import operator
import re
from collections.abc import Iterable, Mapping

from ntransformer.errors import InputError, ModelError, UnsupportedError
from ntransformer.text.bpe import BytePairs
from ntransformer.text.sentencepiece import RankedPieces, SentencePieces
from ntransformer.text.splitting import choose_splitting
from ntransformer.text.vocabulary import (
    PREFIX,
    TAG,
    Kind,
    damaged,
    read_flag,
    read_numbers,
    read_strings,
    read_vocabulary,
)


class Tokenizer:
    """Byte-level BPE or SentencePiece. `pre` overrides the file's `tokenizer.ggml.pre`.

    A marker is a token that gives a prompt its structure: a control token such as <|im_end|>,
    which is never printed, or a tag such as <think>, which is.
    """

    def __init__(self, metadata: Mapping[str, object], *, pre: str | None = None) -> None:
        self._model: BytePairs | SentencePieces
        if (name := _model_name(metadata)) == "gpt2":
            vocabulary = read_vocabulary(metadata, {})
            declared = metadata.get(PREFIX + "pre")
            if not isinstance(declared, str | None):
                raise damaged("pre", "is not a string")
            merges = read_strings(metadata, "merges")
            splitting = choose_splitting(declared, pre, vocabulary.texts)
            self._model = BytePairs(vocabulary, merges, splitting)
            self.space_prefix = False
            bos_by_default = splitting.add_bos
        elif name == "gemma4":
            vocabulary = read_vocabulary(metadata, {})
            self._model = RankedPieces(vocabulary, read_strings(metadata, "merges"))
            self.space_prefix, bos_by_default = False, True
        else:
            usual = {"unknown": "<unk>", "bos": "<s>", "eos": "</s>"}
            vocabulary = read_vocabulary(metadata, usual)
            given = read_numbers(metadata, "scores", len(vocabulary.texts))
            scores = [0.0] * len(vocabulary.texts) if given is None else given.tolist()
            self.space_prefix = read_flag(metadata, "add_space_prefix", True)
            self._model = SentencePieces(vocabulary, scores, self.space_prefix)
            bos_by_default = True

        self._vocabulary = vocabulary
        self.size = len(vocabulary.texts)
        self.bos: int | None = vocabulary.roles.get("bos")
        self.eos: int | None = vocabulary.roles.get("eos")
        self.end_tokens: frozenset[int] = vocabulary.end_tokens
        self.adds_bos = read_flag(metadata, "add_bos_token", bos_by_default)
        self.adds_bos |= name == "gemma4"  # Its first files deny it, and it is lost without one.
        added = vocabulary.user_defined
        self.tags: Mapping[str, int] = {t: added[t] for t in added if TAG.fullmatch(t)}
        self.markers: Mapping[str, int] = {**self.tags, **vocabulary.control}
        self._added_words = {t: added[t] for t in added if t not in self.tags}

    def encode(self, text: str, *, add_bos: bool | None = None, special: bool = False) -> list[int]:
        """`add_bos=None` does as the file says. `special` reads control tokens in the text."""
        if not isinstance(text, str):
            raise InputError(f"The text must be a string, not {type(text).__name__}.")
        check_unicode(text)
        parts = _split(text, self.markers if special else self.tags)
        return self.encode_parts(parts, add_bos=add_bos)

    def split_markers(self, text: str) -> list[str | int]:
        """The markers in a text, as ids, and the stretches between them."""
        return _split(text, self.markers)

    def encode_parts(self, parts: Iterable[str | int], *, add_bos: bool | None = None) -> list[int]:
        """Ids pass through. Strings are plain text, which never yields a marker."""
        tokens: list[int] = []
        for part in parts:
            for item in _split(part, self._added_words) if isinstance(part, str) else [part]:
                tokens += self._model.encode(item) if isinstance(item, str) else [item]
        wanted = self.adds_bos if add_bos is None else add_bos
        if wanted and self.bos is not None and tokens[:1] != [self.bos]:
            tokens.insert(0, self.bos)
        return tokens

    def decode(
        self, tokens: Iterable[int], *, special: bool = False, strip_space: bool = True
    ) -> str:
        """The inverse of `encode`. Bytes that are not UTF-8 become U+FFFD.

        SentencePiece puts a space before a text. Pass `strip_space=False` when the tokens
        continue a prompt, where that space is real.
        """
        if not isinstance(tokens, Iterable):
            raise InputError(f"Tokens must be a list of ids, not {type(tokens).__name__}.")
        data = b"".join([self.piece(token, special=special) for token in tokens])
        if strip_space and self.space_prefix:
            data = data.removeprefix(b" ")
        return data.decode(errors="replace")

    def piece(self, token: int, *, special: bool = False) -> bytes:
        """A token's bytes, maybe part of a character. Control tokens have none unless `special`."""
        try:
            token = operator.index(token)
        except TypeError:
            raise InputError(f"A token must be an integer, not {type(token).__name__}.") from None
        if not 0 <= token < self.size:
            raise InputError(f"There is no token {token}: ids run from 0 to {self.size - 1}.")
        text = self._vocabulary.texts[token]
        match self._vocabulary.kinds[token]:
            case Kind.CONTROL | Kind.UNKNOWN | Kind.UNUSED:
                return text.encode(errors="replace") if special else b""
            case Kind.BYTE:
                return bytes.fromhex(text[3:5])
            case Kind.USER_DEFINED if text in self.tags or isinstance(self._model, BytePairs):
                return text.encode(errors="replace")
            case _:
                return self._model.piece(text)

    def role_text(self, role: str) -> str | None:
        """The text of the "bos", "eos", "unknown" or "padding" token, if the file has one."""
        token = self._vocabulary.roles.get(role)
        return None if token is None else self._vocabulary.texts[token]


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text is not valid Unicode: it holds the lone surrogate "
            f"U+{ord(text[error.start]):04X} at character {error.start}. Give it as UTF-8."
        ) from None


def tokenizer_lacks(metadata: Mapping[str, object]) -> list[str]:
    name = str(metadata.get(PREFIX + "model", "none"))
    is_known = name in ("gpt2", "llama", "gemma4", "none", "no_vocab")
    return [] if is_known else [f"the tokenizer {name!r:.40}"]


def _model_name(metadata: Mapping[str, object]) -> str:
    name = metadata.get(PREFIX + "model", "none")
    if not isinstance(name, str):
        raise damaged("model", "is not a string")
    if name in ("none", "no_vocab"):
        raise ModelError(
            "The model has no tokenizer, so it cannot read or write text. "
            "Use a GGUF that includes its vocabulary."
        )
    if lacks := tokenizer_lacks(metadata):
        raise UnsupportedError(
            lacks, "Use a model with byte-level BPE ('gpt2') or SentencePiece ('llama', 'gemma4')."
        )
    return name


def _split(text: str, tokens: Mapping[str, int]) -> list[str | int]:
    # A pattern of all the markers would take longer to compile than most texts take to encode.
    present = sorted((token for token in tokens if token in text), key=len, reverse=True)
    pieces = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
    return [tokens[piece] if i % 2 else piece for i, piece in enumerate(pieces) if piece]
