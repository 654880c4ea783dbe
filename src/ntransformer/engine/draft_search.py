"""Looks on the disk for files that could draft for a model. Only headers are read."""

import logging
import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from ntransformer.engine.draft_files import fault_of, is_side_file, sizes_agree
from ntransformer.errors import Error
from ntransformer.formats.gguf.model_file import ModelFile, open_model
from ntransformer.formats.gguf.peek import vocabulary_size
from ntransformer.models import DRAFT_HEADS, FAMILIES
from ntransformer.sources.catalog import Listed, beside

log = logging.getLogger(__name__)

MOST_WEIGHTS, MOST_BYTES = 0.4, 0.5
"""Of the model's. Weights are counted too, since the model itself at fewer bits is no draft."""

MOST_COMPARED = 4
"""A large vocabulary takes tenths of a second to read, so the search ends with so many finds."""


class Candidate(NamedTuple):
    name: str
    """As --draft-model would take it."""
    file: ModelFile


def drafts_on_disk(
    model: ModelFile, ollama_store: str | None, *, only_heads: bool = False
) -> list[Candidate]:
    """The best first: a side file, then the model's own family and manner, then the smallest."""

    def rank(candidate: Candidate) -> tuple[bool, bool, bool, int]:
        file = candidate.file
        other_family = FAMILIES[_architecture(file)] is not FAMILIES[_architecture(model)]
        return not is_side_file(file), other_family, _chats(file) != _chats(model), nbytes(file)

    if only_heads and _architecture(model) not in DRAFT_HEADS:
        return []
    found = (
        each for each in _suitable(model, ollama_store) if is_side_file(each.file) or not only_heads
    )
    return sorted(islice(found, MOST_COMPARED), key=rank)


def is_much_smaller(draft: ModelFile, model: ModelFile) -> bool:
    few = _weights(draft) <= MOST_WEIGHTS * _weights(model)
    return few and nbytes(draft) <= MOST_BYTES * nbytes(model)


def nbytes(file: ModelFile) -> int:
    return sum(tensor.nbytes for tensor in file.tensors.values())


def _suitable(model: ModelFile, ollama_store: str | None) -> Iterator[Candidate]:
    tokens, most = model.metadata.get("tokenizer.ggml.tokens"), MOST_BYTES * nbytes(model)
    if not isinstance(tokens, list):
        return

    def seems_a_head(stored: Listed) -> bool:
        """A side file repeats the model's tables, so beside a small model it is not small."""
        where = f"{stored.path.parent.name}/{stored.path.name}"
        return _architecture(model) in DRAFT_HEADS and "mtp" in where.lower()

    others = beside(model.paths, ollama_store)
    likely = (each for each in others if each.nbytes <= most or seems_a_head(each))
    for stored in sorted(likely, key=lambda each: (not seems_a_head(each), each.nbytes)):
        try:
            size = vocabulary_size(stored.path)
            if not (size is None or sizes_agree(size, len(tokens))):
                continue
            file = open_model(stored.path)
            fault = _unfit(model, file) or fault_of(model, file)
        except (Error, OSError) as error:
            fault = str(error)
        if fault:
            log.debug("%s is passed over as a draft: %s", stored.name, fault)
        else:
            yield Candidate(stored.name, file)


def _unfit(model: ModelFile, file: ModelFile) -> str | None:
    architecture = _architecture(file)
    if architecture not in FAMILIES:
        return "its architecture is not supported"
    if str(file.metadata.get(f"{architecture}.pooling_type", 0)) != "0":
        return "it makes embeddings"
    if not (is_side_file(file) or is_much_smaller(file, model)):
        return "it is not much smaller than the model"
    return None


def _architecture(file: ModelFile) -> str:
    return str(file.metadata.get("general.architecture"))


def _chats(file: ModelFile) -> bool:
    return "tokenizer.chat_template" in file.metadata


def _weights(file: ModelFile) -> int:
    return sum(math.prod(tensor.shape) for tensor in file.tensors.values())
