"""Reads the vocabulary in a SentencePiece `tokenizer.model`, which is one protobuf message."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ntransformer.errors import ModelError
from ntransformer.formats.convert.checkpoint import read_bytes
from ntransformer.formats.gguf import diagnosis

_NORMAL = 1
_UNIGRAM, _BPE = 1, 2


@dataclass(frozen=True, slots=True)
class Piece:
    text: str
    score: float
    kind: int
    """GGUF numbers its token types as SentencePiece does."""


@dataclass(frozen=True, slots=True)
class SentencePieceModel:
    pieces: tuple[Piece, ...]
    adds_space: bool


def read_sentencepiece(path: Path) -> SentencePieceModel:
    pieces, algorithm, adds_space = [], _UNIGRAM, True
    try:
        for field in _fields(read_bytes(path)):
            match field:
                case 1, bytes(piece):
                    pieces.append(_piece(piece))
                case 2, bytes(trainer):
                    algorithm = int(dict(_fields(trainer)).get(3, _UNIGRAM))
                case 3, bytes(normalizer):
                    adds_space = bool(dict(_fields(normalizer)).get(3, True))
        if not pieces:
            raise ValueError("no pieces")
    except (IndexError, ValueError, struct.error) as error:
        raise diagnosis.damaged(path, "it is not a SentencePiece model") from error
    if algorithm != _BPE:
        raise ModelError(f"{path} is a SentencePiece model of another kind than BPE, Llama's kind.")
    return SentencePieceModel(tuple(pieces), adds_space)


def _piece(message: bytes) -> Piece:
    match {2: bytes(4), 3: _NORMAL} | dict(_fields(message)):
        case {1: bytes(text), 2: bytes(score), 3: int(kind)} if kind <= 6:
            return Piece(text.decode(), struct.unpack("<f", score)[0], kind)
    raise ValueError("not a piece")


def _fields(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    """Each field's number, with its integer or its bytes."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == 0:
            value, at = _varint(message, at)
            yield number, value
            continue
        if wire_type == 2:
            length, at = _varint(message, at)
        elif wire_type in (1, 5):
            length = 8 if wire_type == 1 else 4
        else:
            raise ValueError("unknown wire type")
        if at + length > len(message):
            raise ValueError("cut short")
        yield number, message[at : at + length]
        at += length


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (message[at + index] & 0x7F) << 7 * index
        if message[at + index] < 0x80:
            return value, at + index + 1
    raise ValueError("an integer is too long")
