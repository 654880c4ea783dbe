"""What the conversion of a checkpoint would hold, found without its weights."""

from pathlib import Path
from types import MappingProxyType

from ntransformer.errors import ModelError
from ntransformer.formats.architectures.shape import Shape
from ntransformer.formats.convert.checkpoint import INDEX, WEIGHTS, Stored, read_json, read_tensors
from ntransformer.formats.convert.config import read_config
from ntransformer.formats.convert.converter import header
from ntransformer.formats.convert.tensors import find_parts, with_stored_hashes, with_stored_head
from ntransformer.formats.convert.vocabulary import read_vocabulary
from ntransformer.formats.gguf.model_file import ModelFile
from ntransformer.sources.hub import Revision
from ntransformer.sources.hub_headers import headers_folder, safetensors_names
from ntransformer.sources.store import writing_to


def outline_of_folder(folder: Path, type: str) -> ModelFile:
    shape, stored = read_config(folder), read_tensors(folder)
    shape = with_stored_hashes(folder, with_stored_head(shape, stored), stored)
    find_parts(folder, shape, stored)
    return _outline(folder, shape, type, folder.resolve().name)


def outline_of_repository(revision: Revision, type: str) -> ModelFile:
    folder = _settings(revision)
    shape = read_config(folder)
    if shape.ngrams is not None:
        raise ModelError(
            f"The size of {revision.repo}'s n-gram table lies among its weights. Plan a GGUF of "
            "it, or pull it first."
        )
    index = read_json(folder / INDEX).get("weight_map")
    names = index if isinstance(index, dict) else safetensors_names(revision, WEIGHTS)
    # Only which tensors there are decides whether it has a draft head.
    shape = with_stored_head(shape, dict.fromkeys(names, Stored(folder, "F32", (), 0)))
    return _outline(folder, shape, type, revision.repo.partition("/")[2])


def vocabulary_of(checkpoint: Path | Revision) -> dict[str, object]:
    folder = checkpoint if isinstance(checkpoint, Path) else _settings(checkpoint)
    shape = read_config(folder)
    return read_vocabulary(folder, shape.tokens, shape.layout.architecture)


def _settings(revision: Revision) -> Path:
    with writing_to(parent := headers_folder(revision.repo)):
        return revision.fetch_settings(parent)


def _outline(folder: Path, shape: Shape, type: str, title: str) -> ModelFile:
    metadata, tensors = header(folder, shape, type, title)
    name = f"{title}-{type.upper()}.gguf"
    return ModelFile((folder,), MappingProxyType(metadata), MappingProxyType(tensors), name)
