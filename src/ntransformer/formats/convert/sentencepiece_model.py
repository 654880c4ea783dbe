"""Reads the vocabulary in a SentencePiece `tokenizer.model`, which is one protobuf message."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ntransformer.errors import ModelError
from ntransformer.formats.convert.checkpoint import read_bytes
from ntransformer.formats.gguf import diagnosis

_BPE, _LAST_KIND = 2, 6

_SCHEMA = """
name: "sentencepiece.proto"
message_type {
  name: "Model"
  field { name: "pieces" number: 1 type_name: "Piece" label: LABEL_REPEATED }
  field { name: "trainer" number: 2 type_name: "Trainer" }
  field { name: "normalizer" number: 3 type_name: "Normalizer" }
}
message_type {
  name: "Piece"
  field { name: "text" number: 1 type: TYPE_BYTES }
  field { name: "score" number: 2 type: TYPE_FLOAT }
  field { name: "kind" number: 3 type: TYPE_UINT32 default_value: "1" }
}
message_type {
  name: "Trainer"
  field { name: "algorithm" number: 3 type: TYPE_UINT32 default_value: "1" }
}
message_type {
  name: "Normalizer"
  field { name: "adds_space" number: 3 type: TYPE_BOOL default_value: "true" }
}
"""
"""The fields that a conversion needs."""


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
    from google.protobuf.message import DecodeError

    try:
        model = _message_class().FromString(read_bytes(path))
        pieces = tuple(Piece(each.text.decode(), each.score, each.kind) for each in model.pieces)
        if not pieces or not all(piece.text and piece.kind <= _LAST_KIND for piece in pieces):
            raise ValueError("no sound pieces")
    except (DecodeError, ValueError) as error:
        raise diagnosis.damaged(path, "it is not a SentencePiece model") from error
    if model.trainer.algorithm != _BPE:
        raise ModelError(f"{path} is a SentencePiece model of another kind than BPE, Llama's kind.")
    return SentencePieceModel(pieces, model.normalizer.adds_space)


def _message_class() -> Any:
    from google.protobuf import descriptor_pb2, message_factory, text_format

    schema = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([schema])["Model"]
