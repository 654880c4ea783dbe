"""Reads hf:OWNER/REPO[:QUANT], and picks the files that it means from those of a repository."""

import contextlib
import re
from collections.abc import Collection

from ntransformer.errors import ModelError
from ntransformer.formats.gguf import diagnosis

PREFIX = "hf:"
PREFERRED = ("Q4_K_M", "Q4_K_XL", "Q4_K_S", "MXFP4", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0")
"""What a name without a QUANT gets, the first that is offered."""

_NAME = re.compile(r"hf:(?://)?(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::(\w[\w./-]{0,200}))?", re.ASCII)
_SHARD = re.compile(r"(-\d{5}-of-(\d{5}))?\.gguf$")
_QUANT = re.compile(
    r"(?<![^-_./])(?:[IT]?Q\d\w*|B?FP?(?:16|32)|(?:MX|NV)FP4\w*)(?![^-./])", re.IGNORECASE
)
_SIDE_FILE = re.compile(
    r"(?i:mmproj|imatrix[^-_]*$|(^|/)(imatrix[^/]*$|mtp/))|((^|/)mtp|eagle3|dflash|dspark)-[^/]*$"
)
"""Projectors, importance matrices and drafts. MTP within a name marks a model that has its head."""

_HIDDEN = re.compile(r"(^|/)[./]")
"""This also covers every name that would lead out of the cache's folder."""


def parse(model: str) -> tuple[str, str]:
    """The repository and the quantization, which may be empty."""
    match = _NAME.fullmatch(model)
    if match is None:
        raise ModelError(
            f"{model!r:.80} is not a name. Write it like hf:OWNER/REPO or hf:OWNER/REPO:Q4_K_M."
        )
    return match[1], match[2] or ""


def is_name(model: str) -> bool:
    return bool(_NAME.fullmatch(model))


def name_of(repo: str, file: str, offered: Collection[str]) -> str | None:
    """The shortest name that picks the file's model from those offered, if any does."""
    stem = _SHARD.sub("", file)
    # A missing shard is no reason for a longer name.
    whole = {unsharded(name) for name in offered}
    base, quant = stem.rpartition("/")[2], _quant_of(stem)
    short = [quant] if _QUANT.fullmatch(quant) and not may_be_a_head(stem, quant) else []
    for wanted in (*short, base, stem):
        with contextlib.suppress(ModelError):
            name = f"{PREFIX}{repo}:{wanted}"
            if is_name(name) and choose_files(repo, wanted, whole) == [f"{stem}.gguf"]:
                return name
    return None


def unsharded(file: str) -> str:
    return _SHARD.sub(".gguf", file)


def is_passed_over(name: str, quant: str) -> bool:
    """A side file is chosen only when `quant` is its name."""
    return bool(_SIDE_FILE.search(name)) and not _is_named(name, quant)


def _is_named(name: str, quant: str) -> bool:
    stem, wanted = (_SHARD.sub("", each).upper() for each in (name, quant))
    return f"/{stem}".endswith(f"/{wanted}") and not _QUANT.fullmatch(wanted)


def choose_files(repo: str, quant: str, offered: Collection[str]) -> list[str]:
    """One model's shards in order, or none if the repository holds no GGUF model."""
    if not (models := models_in(offered, quant)):
        passed_over = side_files(offered)
        if passed_over and not any(name.endswith(".safetensors") for name in offered):
            raise ModelError(
                f"{repo} holds only files that go beside a model, such as drafts. To get one, put "
                f"its name after the colon: {diagnosis.listed(passed_over, 8)}."
            )
        return []
    files = models[_choose(repo, quant, list(models))]
    check_shards(repo, files)
    return files


def models_in(offered: Collection[str], quant: str = "") -> dict[str, list[str]]:
    """The shards of each, by its name without their numbers. `quant` may name a side file."""
    models: dict[str, list[str]] = {}
    for name in _ggufs(offered):
        if is_passed_over(name, quant):
            continue
        stem = _SHARD.sub("", name)
        # Some publish a model both whole and in shards.
        if stem not in models or _count(models[stem][0]) == _count(name):
            models.setdefault(stem, []).append(name)
        elif name == f"{stem}.gguf":
            models[stem] = [name]
    return models


def side_files(offered: Collection[str]) -> list[str]:
    return [name for name in _ggufs(offered) if is_passed_over(name, "")]


def check_shards(repo: str, files: list[str]) -> None:
    if len(files) != _count(files[0]):
        raise ModelError(
            f"{repo} has only {len(files)} of the {_count(files[0])} shards of {files[0]}. "
            "Choose another quantization."
        )


def may_be_a_head(name: str, quant: str) -> bool:
    """Some name a head like m-mtp-Q8_0, which only the model beside it gives away."""
    return "-mtp-" in name and not _is_named(name, quant)


def _ggufs(offered: Collection[str]) -> list[str]:
    return sorted(name for name in offered if _SHARD.search(name) and not _HIDDEN.search(name))


def _count(name: str) -> int:
    shard = _SHARD.search(name)
    return int(shard[2]) if shard and shard[2] else 1


def _quant_of(stem: str) -> str:
    return str([stem, *_QUANT.findall(stem)][-1]).upper()


def _choose(repo: str, quant: str, stems: list[str]) -> str:
    if not quant:
        stems = [stem for stem in stems if not may_be_a_head(stem, "")] or stems
    if not quant and len(stems) == 1:
        return stems[0]
    for wanted in [_SHARD.sub("", quant).upper()] if quant else PREFERRED:
        found = [stem for stem in stems if stem.upper() == wanted] or [
            stem
            for stem in stems
            if re.search(rf"(^|[-./]|(?<![A-Z]\d)_){re.escape(wanted)}$", stem.upper())
            or _quant_of(stem) == wanted
        ]
        found = [stem for stem in found if not may_be_a_head(stem, wanted)] or found
        if len(found) > 1:
            raise ModelError(
                f"{repo} has several models at {wanted}. Put one of these after the colon: "
                f"{diagnosis.listed(found, 8)}."
            )
        if found:
            return found[0]
    raise ModelError(
        f"{repo} has no {quant or PREFERRED[0]}. Write hf:{repo}:QUANT with one of: "
        f"{diagnosis.listed(sorted(set(map(_quant_of, stems))), 40)}."
    )
