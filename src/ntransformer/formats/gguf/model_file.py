"""Opens a GGUF model, whole or in shards, from its headers alone."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from types import MappingProxyType

from ntransformer.errors import InputError, ModelError, UnsupportedError
from ntransformer.formats.architectures.streams import NGRAM_TABLE
from ntransformer.formats.gguf import diagnosis
from ntransformer.formats.gguf.header import MAGIC, MAX_TENSORS, Entry, Header, align, read_header
from ntransformer.formats.gguf.ollama_names import usual_metadata, usual_name
from ntransformer.formats.quant import F8_E4M3, F32, Q2_0, SUPPORTED, QuantType
from ntransformer.formats.tensor import Tensor

MAX_SHARDS = 1024

_WIDE_Q2_0 = replace(Q2_0, block_size=128, block_bytes=34)

_TYPES = MappingProxyType({type.code: type for type in SUPPORTED})
_SHARD_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-\d{5}\.gguf")


@dataclass(frozen=True, slots=True)
class ModelFile:
    paths: tuple[Path, ...]
    """The shards in order, as `Tensor.shard` indexes them."""
    metadata: Mapping[str, object] = field(repr=False)
    """Strings, Python numbers and bools, lists of strings, and NumPy arrays of numbers."""
    tensors: Mapping[str, Tensor] = field(repr=False)
    outline_of: str | None = None
    """The name of its first file, if the weights are not on this machine, and so not in `paths`."""

    @property
    def name(self) -> str:
        return self.outline_of or self.paths[0].name


class UnsupportedTypesError(UnsupportedError):
    def __init__(self, outline: ModelFile, lacks: list[str], remedy: str, what: Path) -> None:
        super().__init__(lacks, remedy, str(what))
        self.outline = outline
        """With other types in their place, for finding out what else it lacks."""


def open_model(path: str | os.PathLike[str]) -> ModelFile:
    """Every tensor of the result has a supported type and bytes of its own inside its file."""
    given = read_header(user_path(path))
    diagnosis.check_is_model(given.path, given.metadata)
    number, count = _place(given)
    if count > 1:
        _check_not_joined(given, count)
    paths = _shard_paths(given)
    _check_present(given, paths)
    headers = (
        given if shard == number else _read_shard(shard_path, shard, count)
        for shard, shard_path in enumerate(paths)
    )
    return from_headers(headers, tuple(shard_path.absolute() for shard_path in paths))


def from_headers(headers: Iterable[Header], paths: tuple[Path, ...]) -> ModelFile:
    """The headers are those of all the shards, in order."""
    unknown, tensors, is_wide = list[int](), dict[str, Tensor](), False
    for shard, header in enumerate(headers):
        _check_place(header, shard, len(paths))
        if shard == 0:
            first = header
            diagnosis.check_is_model(first.path, first.metadata)
        usual = _in_usual_names(header, first)
        unknown += (entry.code for entry in usual.entries if not _type_of(entry))
        found = [_tensor(usual, entry, shard) for entry in usual.entries]
        is_wide = is_wide or _has_wide_blocks(usual, found)
        if not (unknown or is_wide):
            _check_bytes(usual, found)
        for tensor in found:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise diagnosis.damaged(header.path, f"tensor {tensor.name!r:.80} appears twice")
        if len(tensors) > MAX_TENSORS:
            raise diagnosis.over_limit(header.path, f"{len(tensors):,} tensors in all", MAX_TENSORS)

    if not tensors:
        raise ModelError(f"{first.path} holds no tensors, only metadata. Get the model's own GGUF.")
    if len(paths) > 1 and (n := _integer(first, "split.tensors.count")) not in (0, len(tensors)):
        raise ModelError(
            f"The shards of {first.path} hold {len(tensors)} tensors where {n} are expected, "
            "so they are not one set. Download them again."
        )
    file = ModelFile(paths, metadata_of(first), MappingProxyType(tensors))
    if unknown or is_wide:
        raise UnsupportedTypesError(
            file, *diagnosis.unsupported_types(unknown, wide_q2_0=is_wide), first.path
        )
    return file


def read_metadata(path: str | os.PathLike[str]) -> Mapping[str, object]:
    """A model's metadata, even if its tensors are absent, cut short or of unsupported types."""
    header = read_header(user_path(path))
    number, count = _place(header)
    if number:
        first = _shard_paths(header)[0]
        _check_present(header, (first,))
        header = _read_shard(first, 0, count)
    return metadata_of(header)


def metadata_of(first: Header) -> Mapping[str, object]:
    diagnosis.check_is_model(first.path, first.metadata)
    return MappingProxyType(usual_metadata(first.whole_metadata()))


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expands `~`. Unlike `Path.expanduser`, it leaves `~name` alone if there is no such user."""
    if "\0" in os.fsdecode(path):
        raise InputError(f"{os.fspath(path)!r:.200} is no path, since it holds a NUL character.")
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _in_usual_names(header: Header, first: Header) -> Header:
    architecture = str(first.metadata.get("general.architecture"))
    named = ((usual_name(architecture, entry.name), entry) for entry in header.entries)
    return replace(
        header, entries=tuple(replace(entry, name=name) for name, entry in named if name)
    )


def _in_file_order(tensors: list[Tensor]) -> list[Tensor]:
    return sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes))


def _check_bytes(header: Header, tensors: list[Tensor]) -> None:
    for left, right in pairwise(_in_file_order(tensors)):
        if left.offset + left.nbytes > right.offset:
            raise diagnosis.damaged(
                header.path, f"tensors {left.name!r:.80} and {right.name!r:.80} overlap"
            )
    if tensors and (end := _end(tensors)) > header.file_bytes:
        # Writers pad the last tensor too, so this is the size that a download page shows.
        raise diagnosis.cut_short(header.path, header.file_bytes, align(end, header.alignment))


def _has_wide_blocks(header: Header, tensors: list[Tensor]) -> bool:
    """Some Bonsai files give Q2_0's number to another type, which only the offsets betray."""
    for left, right in pairwise(_in_file_order(tensors)):
        if left.type == Q2_0 and left.offset + left.nbytes > right.offset:
            nbytes = left.rows * _WIDE_Q2_0.row_bytes(left.columns)
            return align(left.offset + nbytes, header.alignment) == right.offset
    return False


def _type_of(entry: Entry) -> QuantType | None:
    is_f8_table = (entry.name, entry.code) == (NGRAM_TABLE, F8_E4M3.code)
    return F8_E4M3 if is_f8_table else _TYPES.get(entry.code)


def _tensor(header: Header, entry: Entry, shard: int) -> Tensor:
    type = _type_of(entry) or F32
    tensor = Tensor(entry.name, type, entry.shape, header.data_start + entry.offset, shard)
    if tensor.columns % type.block_size:
        fault = f"has rows of {tensor.columns} values, but {type.name} packs {type.block_size}"
    elif entry.offset % header.alignment:
        fault = f"is not aligned to {header.alignment} bytes"
    elif max(tensor.offset + tensor.nbytes, *tensor.shape) >= 1 << 63:
        fault = "lies beyond the limit of 2^63 bytes"
    else:
        return tensor
    raise diagnosis.damaged(header.path, f"tensor {entry.name!r:.80} {fault}")


def _end(tensors: list[Tensor]) -> int:
    return max(tensor.offset + tensor.nbytes for tensor in tensors)


def _integer(header: Header, key: str) -> int:
    value = header.metadata.get(key, 0)
    if not isinstance(value, int) or value < 0:
        raise diagnosis.damaged(header.path, f"{key} is {value!r:.40}, not a count")
    return value


def _place(header: Header) -> tuple[int, int]:
    """Which shard this is, from 0, and of how many. Merging shards leaves a count of 0."""
    count = _integer(header, "split.count")
    if count <= 1:
        return 0, 1
    if count > MAX_SHARDS:
        raise diagnosis.over_limit(header.path, f"{count:,} shards", MAX_SHARDS)
    number = _integer(header, "split.no")
    if number >= count:
        raise diagnosis.damaged(header.path, f"it claims to be shard {number + 1} of {count}")
    return number, count


def _shard_paths(header: Header) -> tuple[Path, ...]:
    """Shards are sought beside the name given, then beside the file that it links to."""
    number, count = _place(header)
    if count == 1:
        return (header.path,)
    suffixes = [f"-{shard + 1:05}-of-{count:05}.gguf" for shard in range(count)]
    sets = [
        tuple(path.with_name(name["stem"] + suffix) for suffix in suffixes)
        for path in (header.path, header.path.resolve())
        if (name := _SHARD_NAME.fullmatch(path.name)) and path.name.endswith(suffixes[number])
    ]
    if not sets:
        raise ModelError(
            f"{header.path} is shard {number + 1} of {count}, but its name does not lead to the "
            f"others. Name it NAME{suffixes[number]}, and the others likewise."
        )
    return max(sets, key=lambda paths: sum(map(os.path.exists, paths)))


def _check_present(given: Header, paths: tuple[Path, ...]) -> None:
    if missing := [path.name for path in paths if not path.exists()]:
        raise ModelError(
            f"{given.path} is one shard of a model, and others are missing: "
            f"{diagnosis.listed(missing, 8)}. Download them into the same folder."
        )


def _read_shard(path: Path, number: int, count: int) -> Header:
    header = read_header(path)
    _check_place(header, number, count)
    _check_not_joined(header, count)
    return header


def _check_place(header: Header, number: int, count: int) -> None:
    if _place(header) != (number, count):
        raise ModelError(
            f"{header.path} is not shard {number + 1} of {count}, as its name says. "
            "Download it again."
        )


def _check_not_joined(header: Header, count: int) -> None:
    """Another header right after a shard's last byte means that `cat` was used on the set."""
    tensors = [_tensor(header, entry, 0) for entry in header.entries]
    end = _end(tensors) if tensors else header.end
    try:
        with header.path.open("rb") as file:
            for start in (end, align(end, header.alignment)):
                if os.pread(file.fileno(), len(MAGIC), start) == MAGIC:
                    raise diagnosis.joined_shards(header.path, count)
    except OSError as error:
        raise diagnosis.unreadable(header.path, error) from error
