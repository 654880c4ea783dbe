"""Models with random weights that keep activations near 1 at any depth."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

from ntransformer.formats.architectures.shape import (
    EMBEDDING,
    HEAD,
    ROPE_FACTORS,
    Shape,
    role,
    stays_f32,
)
from ntransformer.formats.architectures.streams import NGRAM_TABLE
from ntransformer.formats.gguf import writer
from ntransformer.formats.gguf.parallel_write import write_pieces
from ntransformer.formats.quant import F32, QuantType
from ntransformer.formats.synth.random_blocks import random_rows
from ntransformer.formats.synth.routers import row_gains
from ntransformer.formats.synth.vocabulary import Dialect, vocabulary_metadata
from ntransformer.formats.tensor import Tensor
from ntransformer.progress import Progress, silent

_PIECE_BYTES = 4 << 20

_GAINS = MappingProxyType(
    dict.fromkeys(("attn_q", "attn_k"), 1.3)
    | dict.fromkeys(("attn_output", "ssm_out", "ffn_down", "ffn_down_exps", "ffn_down_shexp"), 0.5)
)
"""The size of a matrix's output for an input of size 1, where that is not 1."""
_HEAD_GAIN = 2.0
_MIXER_GAIN = 2.0
"""A mixer of streams lets half of each through."""
_BIAS = 0.02
"""Small, since a bias is the same for every token and so draws them to the same experts."""
_CONTROL_DAMPING = 0.25
"""Keeps control tokens off the top of the logits, so that greedy runs do not end by chance."""


@dataclass(frozen=True, slots=True)
class RandomModel:
    """A model that is described but not yet written."""

    shape: Shape
    dialect: Dialect
    metadata: Mapping[str, object]
    tensors: Mapping[str, Tensor]
    skewed: bool = False
    """Its routers have favourites. Otherwise every expert is as likely as any other."""

    @property
    def file_bytes(self) -> int:
        return writer.file_size(self.metadata, self.tensors)

    def only(self, keeps: Callable[[str], bool]) -> "RandomModel":
        """With some of the tensors, and all of the keys."""
        kept = (tensor for name, tensor in self.tensors.items() if keeps(name))
        return replace(self, tensors=writer.lay_out(self.metadata, kept))


def random_model(
    shape: Shape, dialect: Dialect, type_of: Callable[[str], QuantType], extra: Mapping[str, object]
) -> RandomModel:
    """`type_of` is asked for each matrix by name. `extra` sets keys, or with None removes them."""
    merged = {**shape.metadata(), **vocabulary_metadata(shape.tokens, dialect), **extra}
    metadata = {key: value for key, value in merged.items() if value is not None}
    tensors = (
        Tensor(name, F32 if stays_f32(name, sizes) else type_of(name), sizes)
        for name, sizes in shape.tensor_shapes().items()
    )
    return RandomModel(shape, dialect, metadata, writer.lay_out(metadata, tensors))


def write_random(
    model: RandomModel,
    path: Path,
    progress: Progress = silent,
    seed: int = 0,
    overwrite: bool = False,
) -> None:
    """The weights depend on the tensors and the seed, not on the metadata or the threads."""
    total = sum(tensor.nbytes for tensor in model.tensors.values())
    with writer.create(path, model.metadata, model.tensors, overwrite=overwrite) as descriptor:
        weights = _Weights(model, seed)
        write_pieces(
            descriptor, weights.pieces, weights.make, lambda done: progress("write", done, total)
        )


@dataclass(frozen=True, slots=True)
class _Piece:
    tensor: Tensor
    rows: range
    std: float
    key: tuple[int, int]

    @property
    def offset(self) -> int:
        return self.tensor.offset + self.rows.start * self.tensor.row_bytes


class _Weights:
    """Large matrices are windows, at random offsets, on pools of blocks that are drawn once.

    The embedding and the head are drawn in full, since equal rows there would make logits tie.
    """

    def __init__(self, model: RandomModel, seed: int) -> None:
        self._model = model
        self._seed = seed
        self.pieces = list(self._split())
        self._pools: dict[tuple[QuantType, float], NDArray[np.uint8]] = {}
        for piece in filter(self._is_pooled, self.pieces):
            type = piece.tensor.type
            if (type, piece.std) not in self._pools:
                rng = np.random.default_rng((seed, 1, *piece.key))
                blocks = 2 * _PIECE_BYTES // type.block_bytes
                pool = random_rows(type, blocks, type.block_size, rng, piece.std)
                self._pools[type, piece.std] = pool

    def make(self, piece: _Piece) -> np.ndarray:
        tensor, shape = piece.tensor, self._model.shape
        rng = np.random.default_rng((self._seed, 0, *piece.key))
        if tensor.name == ROPE_FACTORS:
            return shape.rope_factors()
        if role(tensor.name) == "ssm_a":
            return rng.uniform(-0.5, -0.01, tensor.columns).astype(np.float32)
        if tensor.name.endswith("layer_output_scale.weight"):
            return rng.uniform(0.7, 0.9, 1).astype(np.float32)
        if tensor.name.endswith(".scale"):
            gain = tensor.columns**0.5 if role(tensor.name) == "ffn_gate_inp.scale" else 1
            return rng.uniform(0.9 * gain, 1.1 * gain, tensor.columns).astype(np.float32)
        if role(tensor.name).endswith("_clip"):
            return rng.uniform(0.5, 1.5, (len(piece.rows), tensor.columns)).astype(np.float32)
        if "norm" in tensor.name or tensor.name.endswith("sinks.weight"):
            gain = _MIXER_GAIN if "hc_" in tensor.name else 1.0
            if shape.gemma and role(tensor.name) == "attn_q_norm":
                gain = tensor.columns**-0.5  # Its scores have no other scale.
            return rng.uniform(0.5 * gain, 1.5 * gain, tensor.columns).astype(np.float32)
        if role(tensor.name) == "ffn_gate_inp" and self._model.skewed:
            return self._skewed_router(piece, rng)
        if not self._is_pooled(piece):
            return random_rows(tensor.type, len(piece.rows), tensor.columns, rng, piece.std)
        pool = self._pools[tensor.type, piece.std]
        blocks = len(piece.rows) * tensor.columns // tensor.type.block_size
        start = rng.integers(len(pool) - blocks)
        return pool[start : start + blocks]

    def _skewed_router(self, piece: _Piece, rng: np.random.Generator) -> NDArray[np.float32]:
        """Each layer has favourites of its own."""
        experts, rows = self._model.shape.experts, piece.rows
        assert experts is not None
        order = np.random.default_rng((self._seed, 2, piece.key[0])).permutation(experts.count)
        gains = row_gains(experts.count, experts.used)[order[rows.start : rows.stop], None]
        values = rng.standard_normal((len(rows), piece.tensor.columns), np.float32)
        return values * gains * np.float32(piece.std)

    @staticmethod
    def _is_pooled(piece: _Piece) -> bool:
        return piece.tensor.nbytes > _PIECE_BYTES and piece.tensor.name not in (EMBEDDING, HEAD)

    def _split(self) -> Iterator[_Piece]:
        indices = {name: index for index, name in enumerate(self._model.shape.tensor_shapes())}
        for name, tensor in self._model.tensors.items():
            index = indices[name]
            step = max(1, _PIECE_BYTES // tensor.row_bytes)
            for rows, std in self._bands(tensor):
                for first in range(0, len(rows), step):
                    yield _Piece(tensor, rows[first : first + step], std, (index, rows[first]))

    def _bands(self, tensor: Tensor) -> list[tuple[range, float]]:
        """Runs of rows, each with its standard deviation."""
        rows, unit = range(tensor.rows), tensor.columns**-0.5
        output = EMBEDDING if self._model.shape.tied else HEAD
        if tensor.name == output or role(tensor.name) == "nextn.shared_head_head":
            controls, std = len(self._model.dialect.controls), _HEAD_GAIN * unit
            controls += tensor.rows - self._model.shape.tokens
            return [(rows[:-controls], std), (rows[-controls:], std * _CONTROL_DAMPING)]
        if tensor.name in (EMBEDDING, NGRAM_TABLE) or tensor.name.endswith("_query.weight"):
            return [(rows, 1.0)]
        if tensor.name.endswith(".bias"):
            return [(rows, _BIAS)]
        gain = _GAINS.get(role(tensor.name), 1.0)
        if role(tensor.name) == "attn_output" and self._model.shape.experts:
            # Attention averages, so each layer amplifies what all tokens have in common. Unless
            # that is held down, deep layers send every token to the same few experts.
            gain = min(gain, self._model.shape.layers**-0.5)
        return [(rows, gain * unit)]
