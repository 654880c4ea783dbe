"""Converts a Hugging Face checkpoint to GGUF, a few megabytes at a time."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ntransformer.errors import InputError, ModelError
from ntransformer.formats import quant
from ntransformer.formats.architectures.layouts import STACKS
from ntransformer.formats.architectures.mixes import MIXES
from ntransformer.formats.architectures.shape import EMBEDDING, HEAD, Shape, role, stays_f32
from ntransformer.formats.convert.checkpoint import SMALL_FILES, read_tensors, weight_files
from ntransformer.formats.convert.config import read_config
from ntransformer.formats.convert.parts import Part
from ntransformer.formats.convert.sampling import read_sampling
from ntransformer.formats.convert.tensors import (
    find_parts,
    with_stored_hashes,
    with_stored_head,
)
from ntransformer.formats.convert.vocabulary import read_vocabulary
from ntransformer.formats.gguf import diagnosis, writer
from ntransformer.formats.gguf.model_file import user_path
from ntransformer.formats.gguf.parallel_write import write_pieces
from ntransformer.formats.quant import QuantType
from ntransformer.formats.tensor import Tensor
from ntransformer.progress import Progress, silent

TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1")

_PIECE_VALUES = 1 << 18
_F16_MAX = 65504.0


@dataclass(frozen=True, slots=True)
class _Piece:
    tensor: Tensor
    offset: int
    part: Part | None = None
    """RoPE's factors come from the settings."""
    rows: slice = field(default_factory=lambda: slice(None))
    """Within the part."""


def convert(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    type: str = "q8_0",
    progress: Progress = silent,
    overwrite: bool = False,
    *,
    name: str | None = None,
) -> Path:
    """`source` is the checkpoint's folder.

    Below 8 bits the head stays at Q8_0, since it is the matrix that suffers most. Experts
    that come as MXFP4 stay so. A draft head is kept, and vision towers are left out.
    """
    check_output(out, type, overwrite)
    folder, path = user_path(source), user_path(out)
    _check_not_source(folder, path)

    shape = read_config(folder)
    stored = read_tensors(folder)
    shape = with_stored_hashes(folder, with_stored_head(shape, stored), stored)
    parts = find_parts(folder, shape, stored)
    metadata, tensors = header(folder, shape, type, name or folder.resolve().name)
    total = sum(tensor.nbytes for tensor in tensors.values())
    with writer.create(path, metadata, tensors, overwrite=overwrite, durable=True) as descriptor:
        write_pieces(
            descriptor,
            [piece for tensor in tensors.values() for piece in _split(tensor, parts)],
            lambda piece: _encode(piece, shape),
            lambda done: progress("convert", done, total),
        )
    return path


def header(
    folder: Path, shape: Shape, type: str, name: str
) -> tuple[dict[str, object], dict[str, Tensor]]:
    """The metadata and tensors of a conversion. Only the checkpoint's settings are read."""
    mix = MIXES[type.lower()]
    metadata = {
        **shape.metadata(),
        "general.name": _printable(name),
        "general.file_type": mix.file_type,
        **read_sampling(folder),
        **read_vocabulary(folder, shape.tokens, shape.layout.architecture),
    }
    return metadata, writer.lay_out(metadata, _tensors(shape, mix.base))


def check_output(out: str | os.PathLike[str], type: str, overwrite: bool) -> None:
    """What can be refused before the checkpoint is at hand."""
    if type.lower() not in TYPES:
        raise InputError(
            f"Cannot convert to {type!r:.40}; choose from {', '.join(TYPES)}. "
            "For other types, convert to f16 and run llama.cpp's llama-quantize."
        )
    writer.check_target(user_path(out), overwrite)


def _check_not_source(folder: Path, path: Path) -> None:
    inputs = (folder / name for name in (*SMALL_FILES, *weight_files(folder)))
    if path.resolve() in (file.resolve() for file in inputs):
        raise InputError(f"The output {path} is a file of the checkpoint. Choose another name.")


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


def _tensors(shape: Shape, base: QuantType) -> Iterator[Tensor]:
    for name, sizes in shape.tensor_shapes().items():
        if stays_f32(name, sizes):
            type = quant.F32
        elif role(name) in STACKS and shape.experts and shape.experts.type:
            type = shape.experts.type
        elif sizes[-1] % base.block_size:
            type = quant.F16
        elif name == (EMBEDDING if shape.tied else HEAD) and not base.is_float:
            type = quant.Q8_0
        else:
            type = base
        yield Tensor(name, type, sizes)


def _split(tensor: Tensor, parts: Mapping[str, list[Part]]) -> Iterator[_Piece]:
    if tensor.name not in parts:
        yield _Piece(tensor, tensor.offset)
        return
    rows = tensor.rows // len(parts[tensor.name])
    for index, part in enumerate(parts[tensor.name]):
        step = rows if part.transposed else max(1, _PIECE_VALUES // tensor.columns)
        for first in range(0, rows, step):
            offset = tensor.offset + (index * rows + first) * tensor.row_bytes
            yield _Piece(tensor, offset, part, slice(first, first + step))


def _encode(piece: _Piece, shape: Shape) -> np.ndarray:
    from gguf import GGMLQuantizationType, quants

    tensor, part = piece.tensor, piece.part
    if part is None:
        return shape.rope_factors()
    if part.scales:
        return part.blocks(piece.rows)
    values = part.values(piece.rows)
    peak = float(np.abs(values).max())
    if not np.isfinite(peak):
        raise diagnosis.damaged(part.stored.path, f"{tensor.name} has values that are not finite")
    if peak > _F16_MAX and tensor.type not in (quant.F32, quant.BF16):
        raise ModelError(
            f"{tensor.name} reaches {peak:.3g}, too much for {tensor.type.name}. Convert to bf16."
        )
    # The quantizer loops in Python over 16 rows at a time, so it is handed a single long one.
    with np.errstate(all="ignore"):
        return quants.quantize(values.reshape(1, -1), GGMLQuantizationType(tensor.type.code))
