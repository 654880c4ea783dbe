"""Converts a Hugging Face Llama checkpoint to GGUF, a few megabytes at a time."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

import numpy as np

from ntransformer.errors import InputError, ModelError
from ntransformer.formats import diagnosis, hub, quant, writer
from ntransformer.formats.checkpoint import SMALL_FILES, Stored, read_tensors, weight_files
from ntransformer.formats.checkpoint_config import read_config
from ntransformer.formats.checkpoint_vocabulary import read_vocabulary
from ntransformer.formats.gguf import user_path
from ntransformer.formats.mixes import MIXES
from ntransformer.formats.parallel_write import write_pieces
from ntransformer.formats.quant import QuantType
from ntransformer.formats.shape import EMBEDDING, HEAD, ROPE_FACTORS, Shape, role
from ntransformer.formats.tensor import Tensor
from ntransformer.progress import Progress, silent

TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1")

_PIECE_VALUES = 1 << 18
_F16_MAX = 65504.0

_SOURCE_NAMES = MappingProxyType(
    {
        "token_embd": "model.embed_tokens",
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
        "output_norm": "model.norm",
        "output": "lm_head",
    }
)


@dataclass(frozen=True, slots=True)
class _Piece:
    tensor: Tensor
    rows: range

    @property
    def offset(self) -> int:
        return self.tensor.offset + self.rows.start * self.tensor.row_bytes


def convert(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    type: str = "q8_0",
    progress: Progress = silent,
    overwrite: bool = False,
    *,
    name: str | None = None,
) -> Path:
    """`source` is a folder, or OWNER/REPO to fetch into Hugging Face's own cache.

    Below 8 bits the head stays at Q8_0, since it is the matrix that suffers most.
    """
    if type.lower() not in TYPES:
        raise InputError(
            f"Cannot convert to {type!r:.40}; choose from {', '.join(TYPES)}. "
            "For other types, convert to f16 and run llama.cpp's llama-quantize."
        )
    mix, path = MIXES[type.lower()], user_path(out)
    writer.check_target(path, overwrite)
    folder = _locate(source, progress)
    _check_not_source(folder, path)

    config = read_config(folder)
    shape = config.shape
    sources = _match(folder, shape, read_tensors(folder))
    metadata = {
        **config.metadata,
        "general.name": name or _printable(user_path(source).resolve().name),
        "general.file_type": mix.file_type,
        **read_vocabulary(folder, shape.vocabulary),
    }
    tensors = writer.lay_out(metadata, _tensors(shape, mix.base))
    total = sum(tensor.nbytes for tensor in tensors.values())
    with writer.create(path, metadata, tensors, overwrite=overwrite, durable=True) as descriptor:
        write_pieces(
            descriptor,
            [piece for tensor in tensors.values() for piece in _split(tensor, shape)],
            lambda piece: _encode(piece, shape, sources),
            lambda done: progress("convert", done, total),
        )
    return path


def _locate(source: str | os.PathLike[str], progress: Progress) -> Path:
    folder = user_path(source)
    if os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises where access is denied)
        return folder
    if os.path.lexists(folder):
        raise ModelError(f"{folder} is a file. Pass the folder that holds the model's config.json.")
    is_name = isinstance(source, str) and re.fullmatch(r"(hf:)?\w[\w.-]*/[\w.-]+", source)
    if is_name and not os.path.lexists(folder.parent):
        return hub.fetch_checkpoint(str(source).removeprefix("hf:"), progress)
    raise ModelError(f"{folder} does not exist. Pass a Hugging Face folder or OWNER/REPO.")


def _check_not_source(folder: Path, path: Path) -> None:
    inputs = (folder / name for name in (*SMALL_FILES, *weight_files(folder)))
    if path.resolve() in (file.resolve() for file in inputs):
        raise InputError(f"The output {path} is a file of the checkpoint. Choose another name.")


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


def _match(folder: Path, shape: Shape, stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """The checkpoint's tensor for each of GGUF's. Dropping an unknown one could change answers."""
    left, sources = dict(stored), {}
    for name, sizes in shape.tensor_shapes().items():
        if name == ROPE_FACTORS:
            continue
        layer = f"model.layers.{name.split('.')[1]}." if name.startswith("blk.") else ""
        wanted = f"{layer}{_SOURCE_NAMES[role(name)]}.weight"
        if wanted not in left:
            raise diagnosis.damaged(folder, f"it has no tensor {wanted}")
        sources[name] = left.pop(wanted)
        if (found := sources[name].shape) != sizes:
            raise diagnosis.damaged(folder, f"{wanted} is {found}, but config.json implies {sizes}")
    # A tied head and RoPE's frequencies are sometimes saved, though they follow from the rest.
    if unknown := sorted(n for n in left if n != "lm_head.weight" and not n.endswith(".inv_freq")):
        raise ModelError(
            f"{folder} holds tensors that Llama does not have ({diagnosis.listed(unknown, 2)}), "
            "so this variant is not supported."
        )
    return sources


def _tensors(shape: Shape, base: QuantType) -> Iterator[Tensor]:
    for name, sizes in shape.tensor_shapes().items():
        if len(sizes) == 1:
            type = quant.F32
        elif sizes[-1] % base.block_size:
            type = quant.F16
        elif name == (EMBEDDING if shape.tied else HEAD) and not base.is_float:
            type = quant.Q8_0
        else:
            type = base
        yield Tensor(name, type, sizes)


def _split(tensor: Tensor, shape: Shape) -> Iterator[_Piece]:
    """In whole heads, since the rows of Q and K move within a head."""
    step = shape.head_size * max(1, _PIECE_VALUES // (shape.head_size * tensor.columns))
    rows = range(tensor.rows)
    return (_Piece(tensor, rows[first : first + step]) for first in rows[::step])


def _encode(piece: _Piece, shape: Shape, sources: Mapping[str, Stored]) -> np.ndarray:
    from gguf import GGMLQuantizationType, quants

    tensor = piece.tensor
    if tensor.name == ROPE_FACTORS and shape.rope_scaling:
        return shape.rope_scaling.factors(shape.head_size, shape.rope_base)
    source = sources[tensor.name]
    values = source.read(piece.rows)
    peak = float(np.abs(values).max())
    if not np.isfinite(peak):
        raise diagnosis.damaged(source.path, f"{tensor.name} has values that are not finite")
    if peak > _F16_MAX and tensor.type not in (quant.F32, quant.BF16):
        raise ModelError(
            f"{tensor.name} reaches {peak:.3g}, too much for {tensor.type.name}. Convert to bf16."
        )
    if role(tensor.name) in ("attn_q", "attn_k"):
        # transformers pairs value i of a head with i + half; GGUF pairs neighbours.
        values = values.reshape(-1, 2, shape.head_size // 2, tensor.columns).swapaxes(1, 2)
    # The quantizer loops in Python over 16 rows at a time, so it is handed a single long one.
    with np.errstate(all="ignore"):
        return quants.quantize(values.reshape(1, -1), GGMLQuantizationType(tensor.type.code))
