"""Says what a file is when it is not the model that was wanted, and what to do about it."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

from ntransformer.errors import ModelError
from ntransformer.formats.quant import SUPPORTED

SNIFF_BYTES = 512

_AGAIN = "Download or convert it again."
_CONVERT = "Get a GGUF of the model, or run `ntransformer convert` on its Hugging Face folder."

# Pieces cut by `split`, as hosts with a size limit serve them: m.gguf.part1of2, m.gguf-split-a.
_PIECE = re.compile(r"(?P<whole>.+\.gguf)(?P<mark>\.part(?=\d+of\d|[a-z]{2}$)|-split-)\w+")

_FAILED_DOWNLOADS = (
    (
        rb"version https://git-lfs",
        "is a Git LFS pointer, not the model. Run `git lfs pull`, or download the file itself.",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)",
        "is an HTML or XML page, not a model. Download the file itself: on Hugging Face, its "
        "address has /resolve/ in place of /blob/, and a gated model needs a login.",
    ),
)

_SIGNATURES = (
    *_FAILED_DOWNLOADS,
    (
        rb"lmgg|fmgg|tjgg|algg",
        "is in the old GGML format, which GGUF replaced. Get a GGUF of the model.",
    ),
    (rb'(?s).{4}\x00{4}\{\s*"', f"is a safetensors file, not a GGUF. {_CONVERT}"),
    (
        rb"PK\x03\x04|\x80[\x02-\x05]",
        f"is a PyTorch checkpoint or a ZIP archive, not a GGUF. {_CONVERT}",
    ),
    (rb"\x1f\x8b|\xfd7zXZ|\x28\xb5\x2f\xfd|BZh", "is compressed. Unpack it first."),
    (
        rb'\s*\{\s*"',
        "is JSON (a configuration, a manifest or a server's error), not a model. "
        "Pass the GGUF file.",
    ),
    (rb"\x00{24}", "starts with zeros, as an unfinished download does. Download it again."),
)

_OTHER_TYPES = MappingProxyType(
    {
        **{4: "Q4_2", 5: "Q4_3", 9: "Q8_1", 15: "Q8_K"},
        **{24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64"},
        **{31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"},
        **{34: "TQ1_0", 35: "TQ2_0", 43: "F8_E4M3"},
    }
)


def unreadable(path: Path, error: OSError) -> ModelError:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        return ModelError(f"Cannot read {path}: {error.strerror}. Check the file and its access.")
    if path.is_symlink():
        return ModelError(f"{path} is a link to {path.readlink()}, which does not exist.")
    for sibling in _children(path.parent):
        if sibling.name.startswith(path.name) and (piece := _unjoined(sibling)):
            return piece
    return ModelError(f"{path} does not exist. Check the path of the model.")


def not_a_file(path: Path) -> ModelError:
    if not path.is_dir():
        return ModelError(f"{path} is a pipe or a device. Pass a GGUF file on a disk.")
    names = [child.name for child in _children(path)]
    if models := [name for name in names if name.endswith(".gguf")]:
        return ModelError(f"{path} is a folder. Pass a GGUF file in it: {listed(models)}.")
    if "config.json" in names:
        return ModelError(f"{path} is a Hugging Face folder, not a GGUF file. {_CONVERT}")
    return ModelError(f"{path} is a folder with no model in it. Pass a GGUF file.")


def not_gguf(path: Path, start: bytes) -> ModelError:
    if not start:
        return ModelError(f"{path} is empty. Download it again.")
    for signature, verdict in _SIGNATURES:
        if re.match(signature, start):
            return ModelError(f"{path} {verdict}")
    return _unjoined(path) or ModelError(
        f"{path} is not a GGUF file: it starts with {start[:16]!r}. Get a GGUF of the model."
    )


def check_downloaded(path: Path, start: bytes) -> None:
    """Refuses what a failed download leaves in place of a file of any format."""
    for signature, verdict in _FAILED_DOWNLOADS:
        if re.match(signature, start):
            raise ModelError(f"{path} {verdict}")


def wrong_version(path: Path, version: int) -> ModelError:
    if version and not version & 0xFFFFFF:
        return ModelError(f"{path} is a big-endian GGUF. Get the ordinary, little-endian file.")
    return ModelError(f"{path} is GGUF version {version}; versions 2 and 3 are supported. {_AGAIN}")


def cut_short(path: Path, actual: int, expected: int | None) -> ModelError:
    sizes = (
        f"it ends inside its header, after {actual:,} bytes"
        if expected is None
        else f"it should have {expected:,} bytes but has {actual:,}"
    )
    return _unjoined(path) or ModelError(
        f"{path} is cut short: {sizes}. Resume the download or fetch it again."
    )


def over_limit(path: Path, claim: str, limit: int) -> ModelError:
    return damaged(path, f"its header claims {claim}, and the limit is {limit:,}")


def damaged(path: Path, fault: str) -> ModelError:
    return ModelError(f"{path} is damaged: {fault}. {_AGAIN}")


def joined_shards(path: Path, count: int) -> ModelError:
    return ModelError(
        f"{path} is several GGUF shards joined into one file, and shards must not be joined. "
        f"Keep the {count} files side by side and pass any one of them."
    )


def unsupported_types(codes: Sequence[int], *, wide_q2_0: bool) -> tuple[list[str], str]:
    """The faults, and the remedy."""
    names = [_OTHER_TYPES.get(code, f"number {code}") for code in dict.fromkeys(codes)]
    faults = [f"tensors of type {listed(names, 8)}"] if names else []
    faults += ["Q2_0 in blocks of 128 values, where llama.cpp's has 64"] * wide_q2_0
    supported = ", ".join(type.name for type in SUPPORTED)
    return faults, f"Get another quantization; supported: {supported}."


def check_is_model(path: Path, metadata: Mapping[str, object]) -> None:
    """Refuses the GGUF files that lie beside models and are not one."""
    kind, architecture = (str(metadata.get(f"general.{key}")) for key in ("type", "architecture"))
    if kind == "adapter" or "adapter.type" in metadata:
        raise ModelError(
            f"{path} is a LoRA adapter, not a model. Get a GGUF with the adapter merged into its "
            "base model."
        )
    if kind in ("mmproj", "projector", "clip-vision") or architecture == "clip":
        raise ModelError(
            f"{path} is a vision projector (mmproj), not a language model. Get the larger GGUF "
            "that is published beside it."
        )
    if kind == "imatrix":
        raise ModelError(
            f"{path} is an importance matrix for quantizers, not a model. Get one of the larger "
            "GGUF files that are published beside it."
        )


def listed(names: Sequence[str], most: int = 4) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def _unjoined(path: Path) -> ModelError | None:
    piece = _PIECE.fullmatch(path.name)
    if piece is None:
        return None
    whole, mark = piece["whole"], piece["mark"]
    rest = "*"
    # A glob would put piece 10 before piece 2, unless the numbers are padded.
    if many := re.search(r"of([1-9]\d+)$", path.name):
        first = path.with_name(f"{whole}{mark}1of{many[1]}")
        rest = f"{{1..{many[1]}}}of{many[1]}" if os.path.lexists(first) else rest
    return ModelError(
        f"{path} is one piece of a file, and the pieces must be joined first: "
        f"cat '{whole}{mark}'{rest} > '{whole}'"
    )


def _children(folder: Path) -> Iterator[Path]:
    try:
        return iter(sorted(folder.iterdir()))
    except OSError:
        return iter(())
