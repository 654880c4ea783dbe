"""The tokens of a model, read from its metadata and checked."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from numbers import Integral
from typing import Any

import numpy as np

from ntransformer.errors import ModelError

PREFIX = "tokenizer.ggml."

# A token in brackets is markup, such as <think> or [INST], and not a word.
TAG = re.compile(r"<\S.*>|\[\S.*\]")
_BYTE = re.compile(r"<0x[0-9A-Fa-f]{2}>")

# Files often declare one end token while the model ends its turns with another.
_END_TAGS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|eom|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|im_end|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<|content_model_end_sampling|>",
    "<|EOT|>",
    "<｜end▁of▁sentence｜>",
)
# In some vocabularies these are ordinary text, so they count only as control tokens.
_END_TAGS_IF_CONTROL = ("</s>", "<eos>", "[EOS]", "[EOT]")


class Kind(IntEnum):
    """GGUF's token types."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class Vocabulary:
    texts: list[str]
    kinds: list[int]
    ids: dict[str, int]
    control: dict[str, int]
    user_defined: dict[str, int]
    roles: dict[str, int]
    """The ids that the file declares: "bos", "eos", "eot", "eom", "unknown" and "padding"."""
    end_tokens: frozenset[int]


def damaged(key: str, fault: str) -> ModelError:
    return ModelError(
        f"The model's tokenizer is damaged: {PREFIX}{key} {fault}. "
        "Download or convert the model again."
    )


def read_strings(metadata: Mapping[str, object], key: str) -> list[str]:
    value = metadata.get(PREFIX + key)
    if value is None:
        raise damaged(key, "is missing")
    if isinstance(value, np.ndarray) and value.size == 0:
        return []
    if not isinstance(value, list) or not set(map(type, value)) <= {str}:
        raise damaged(key, "is not a list of strings")
    return value


def read_numbers(
    metadata: Mapping[str, object], key: str, count: int
) -> np.ndarray[Any, Any] | None:
    """An optional array with one number for each token."""
    value = metadata.get(PREFIX + key)
    if value is None:
        return None
    if isinstance(value, list) and all(isinstance(item, int | float) for item in value):
        value = np.array(value)
    if not isinstance(value, np.ndarray) or value.ndim != 1 or value.dtype.kind not in "iuf":
        raise damaged(key, "is not a list of numbers")
    if len(value) != count:
        raise damaged(key, f"has {len(value):,} entries for {count:,} tokens")
    return value


def read_flag(metadata: Mapping[str, object], key: str, default: bool) -> bool:
    value = metadata.get(PREFIX + key, default)
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise damaged(key, "is neither true nor false")
    return bool(value)


def read_vocabulary(metadata: Mapping[str, object], default_roles: Mapping[str, str]) -> Vocabulary:
    """`default_roles` gives the text of the token that fills a role which the file leaves open."""
    texts = read_strings(metadata, "tokens")
    if not texts:
        raise damaged("tokens", "is empty")
    ids = dict(zip(texts, range(len(texts)), strict=True))
    roles = {role: ids[text] for role, text in default_roles.items() if text in ids}
    roles |= _declared_roles(metadata, len(texts))
    kinds = _read_kinds(metadata, texts)

    ends = {ids[tag] for tag in _END_TAGS if tag in ids}
    ends |= {roles[role] for role in ("eos", "eot", "eom") if role in roles}
    ends |= _listed_ends(metadata, len(texts))
    # Converters have labelled these as text, which would print them and let a user type them.
    for token in ends | {roles[role] for role in ("bos", "unknown") if role in roles}:
        if TAG.fullmatch(texts[token]):
            kinds[token] = Kind.CONTROL

    def of_kind(kind: Kind) -> dict[str, int]:
        tokens = np.flatnonzero(kinds == kind).tolist()
        return {texts[token]: token for token in tokens if texts[token]}

    control = of_kind(Kind.UNKNOWN) | of_kind(Kind.CONTROL)
    ends |= {control[tag] for tag in _END_TAGS_IF_CONTROL if tag in control}
    if {"<|return|>", "<|call|>", "<|end|>"} <= control.keys():
        # In the Harmony format <|end|> closes one channel, and the turn goes on.
        ends.discard(control["<|end|>"])
    if {"<|start|>", "<|message|>", "<|eom|>", "<|eot|>"} <= control.keys():
        ends.discard(control["<|eom|>"])  # The same in Muse's.
    if not all(_BYTE.fullmatch(texts[token]) for token in np.flatnonzero(kinds == Kind.BYTE)):
        raise damaged("token_type", "marks a token as a byte that is not of the form <0x41>")
    user_defined = of_kind(Kind.USER_DEFINED)
    return Vocabulary(texts, kinds.tolist(), ids, control, user_defined, roles, frozenset(ends))


def _declared_roles(metadata: Mapping[str, object], size: int) -> dict[str, int]:
    roles = {}
    for role in ("bos", "eos", "eot", "eom", "unknown", "padding"):
        key = f"{role}_token_id"
        value = metadata.get(PREFIX + key, -1)
        if not isinstance(value, Integral) or isinstance(value, bool):
            raise damaged(key, "is not an integer")
        token = int(value)
        if 0 <= token < size:
            roles[role] = token
        # -1, signed or not, means "none". Padding is never used, so a stray id does no harm.
        elif token not in (-1, 0xFFFFFFFF) and role != "padding":
            raise damaged(key, f"is {token}, but there are only {size:,} tokens")
    return roles


def _listed_ends(metadata: Mapping[str, object], size: int) -> set[int]:
    """Ollama's converter lists them all, in place of giving each a role."""
    listed = metadata.get(PREFIX + "eos_token_ids")
    if not isinstance(listed, np.ndarray) or listed.dtype.kind not in "iu":
        return set()
    return {token for token in listed.tolist() if 0 <= token < size}


def _read_kinds(metadata: Mapping[str, object], texts: list[str]) -> np.ndarray[Any, Any]:
    kinds = read_numbers(metadata, "token_type", len(texts))
    if kinds is None:
        return np.array([_guess_kind(text) for text in texts], np.int8)
    if not np.isin(kinds, range(max(Kind) + 1)).all():
        raise damaged("token_type", "holds an unknown type")
    return kinds.astype(np.int8)


def _guess_kind(text: str) -> Kind:
    if _BYTE.fullmatch(text):
        return Kind.BYTE
    return Kind.CONTROL if text.startswith("<|") and text.endswith("|>") else Kind.NORMAL
