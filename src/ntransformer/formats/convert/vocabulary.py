"""The tokenizer of a Hugging Face folder, as GGUF's `tokenizer.*` keys."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from ntransformer.errors import Error, ModelError
from ntransformer.formats.convert.checkpoint import CONFIG, read_bytes, read_json
from ntransformer.formats.convert.sentencepiece_model import read_sentencepiece
from ntransformer.formats.gguf import diagnosis

Json = Mapping[str, Any]

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_NEVER_MERGED = -1e9

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_letters(digits: str, marks: str = "") -> tuple[str]:
    word = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    symbols = rf"[^\s\p{{L}}{marks}\p{{N}}]"
    return (rf"{_CONTRACTION}|{_LEAD}{word}+|{digits}| ?{symbols}+[\r\n]*|{_SPACES}",)


def _by_case(digits: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_PRE_TOKENIZERS: Mapping[tuple[str, ...], str] = MappingProxyType(
    {
        ("ByteLevel",): "gpt-2",
        ("Digits", "ByteLevel"): "smollm",
        _by_letters(r"\p{N}{1,3}"): "llama-bpe",
        _by_letters(r"\p{N}"): "qwen2",
        _by_letters(r"\p{N}", marks=r"\p{M}"): "qwen35",
        _by_case(r"\p{N}"): "tekken",
        _by_case(r"\p{N}{1,3}", f"{_CONTRACTION}?"): "gpt-4o",
    }
)
"""GGUF's name for each way to split text, by the steps that `tokenizer.json` takes."""

_OWN_NAMES: Mapping[tuple[str, str], str] = MappingProxyType(
    {
        ("glm4moe", "llama-bpe"): "glm4",
        ("inkling2", "gpt-4o"): "inkling2",
        ("inkling2_loop", "gpt-4o"): "inkling2",
        ("granite", "smollm"): "refact",
        ("granitemoe", "smollm"): "refact",
    }
)
"""Some architectures go by another name for the same split."""

_GEMMA_TAGS = (
    *(f"<|{name}>" for name in ("channel", "tool_call", "tool_response")),
    *(f"<{name}|>" for name in ("channel", "tool_call", "tool_response")),
    '<|"|>',
)
"""Its checkpoints call them special, but a reply is read by them, so GGUF has them printed."""


class _Tokens:
    """One entry for each row of the embedding, which may have rows to spare."""

    def __init__(self, folder: Path, size: int) -> None:
        self._folder = folder
        self.texts = [f"[PAD{id}]" for id in range(size)]
        self.kinds = np.full(size, _UNUSED, np.int32)
        self.scores = np.full(size, _NEVER_MERGED, np.float32)

    def set(self, id: int, text: str, kind: int, score: float = _NEVER_MERGED) -> None:
        if not 0 <= id < len(self.texts):
            raise ModelError(
                f"The tokenizer in {self._folder} has the token {text!r:.40} at {id}, but the "
                f"model has only {len(self.texts)} tokens. Use the model's own tokenizer files."
            )
        self.texts[id], self.kinds[id], self.scores[id] = text.encode().decode(), kind, score

    def add(self, id: int, text: str, special: bool) -> None:
        """An added token may restate an ordinary one, or lie past the model's last row."""
        if id >= len(self.texts):
            return
        if self.kinds[id] not in (_UNKNOWN, _BYTE):
            looks_special = re.fullmatch(r"<[|｜].+[|｜]>", text)
            self.set(id, text, _CONTROL if special or looks_special else _USER_DEFINED)


def read_vocabulary(folder: Path, size: int, architecture: str) -> dict[str, object]:
    try:
        return _read(folder, size, architecture)
    except Error:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise diagnosis.damaged(folder, f"its tokenizer is malformed ({error!r:.80})") from error


def _read(folder: Path, size: int, architecture: str) -> dict[str, object]:
    tokenizer = read_json(folder / "tokenizer.json")
    settings = read_json(folder / "special_tokens_map.json")
    settings |= read_json(folder / "tokenizer_config.json")
    model, tokens = tokenizer.get("model", {}), _Tokens(folder, size)
    steps = list(_steps(tokenizer.get("pre_tokenizer"), "pretokenizers"))

    if "merges" in model and any(step["type"] == "ByteLevel" for step in steps):
        keys = _byte_level(folder, model, steps, tokens)
        keys["pre"] = _OWN_NAMES.get((architecture, str(keys["pre"])), keys["pre"])
    elif architecture == "gemma4" and "merges" in model:
        keys = _sentencepiece_as_json(tokenizer, steps, tokens)
        keys |= {"model": "gemma4", "merges": [" ".join(pair) for pair in _merges(model)]}
    elif (folder / "tokenizer.model").exists():
        keys = _sentencepiece(folder / "tokenizer.model", tokens)
    elif "merges" in model and model.get("byte_fallback"):
        keys = _sentencepiece_as_json(tokenizer, steps, tokens)
    else:
        raise ModelError(
            f"{folder} has no byte-level BPE or SentencePiece tokenizer. Put the model's "
            "tokenizer.json or tokenizer.model there."
        )
    _add_tokens(folder, tokenizer, settings, tokens)
    if keys["model"] == "gemma4":
        tokens.kinds[np.isin(tokens.texts, _GEMMA_TAGS)] = _USER_DEFINED

    keys |= {"tokens": tokens.texts, "token_type": tokens.kinds}
    keys |= _special_ids(folder, settings, tokens)
    keys["add_bos_token"] = _adds_bos(tokenizer, settings, usual=keys["model"] == "llama")
    if isinstance(settings.get("add_eos_token"), bool):
        keys["add_eos_token"] = settings["add_eos_token"]
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    if template := _chat_template(folder, settings):
        metadata["tokenizer.chat_template"] = template.encode().decode()
    return metadata


def _byte_level(folder: Path, model: Json, steps: list[Json], tokens: _Tokens) -> dict[str, object]:
    signature = tuple(filter(None, map(_signature, steps)))
    if signature not in _PRE_TOKENIZERS:
        raise ModelError(
            f"The tokenizer in {folder} splits text in a way that is not supported "
            f"({', '.join(signature):.60}); supported: {', '.join(_PRE_TOKENIZERS.values())}."
        )
    for text, id in model["vocab"].items():
        tokens.set(id, text, _NORMAL)
    return {
        "model": "gpt2",
        "pre": _PRE_TOKENIZERS[signature],
        "merges": [f"{left} {right}" for left, right in _merges(model)],
        "add_space_prefix": False,
    }


def _signature(step: Json) -> str:
    """What a step does to the text's split, or nothing if it only spells bytes."""
    if step["type"] == "Split" and step["behavior"] == "Isolated" and not step.get("invert"):
        return str(step["pattern"].get("Regex", "Split"))
    if step["type"] == "ByteLevel":
        if step.get("add_prefix_space"):
            return "ByteLevel with a leading space"
        return "ByteLevel" if step.get("use_regex", True) else ""
    if step["type"] == "Digits" and not step.get("individual_digits"):
        return "runs of digits"
    return str(step["type"])


def _sentencepiece(path: Path, tokens: _Tokens) -> dict[str, object]:
    model = read_sentencepiece(path)
    for id, piece in enumerate(model.pieces):
        tokens.set(id, piece.text, piece.kind, piece.score)
    return _scored(tokens, model.adds_space)


def _sentencepiece_as_json(
    tokenizer: Json, steps: list[Json], tokens: _Tokens
) -> dict[str, object]:
    """The export dropped the scores, but it kept their order as the order of the merges."""
    model, scores = tokenizer["model"], dict[str, float]()
    for left, right in _merges(model):
        scores.setdefault(left + right, -len(scores))
    for text, id in model["vocab"].items():
        kind = _BYTE if re.fullmatch("<0x[0-9A-F]{2}>", text) else _NORMAL
        kind = _UNKNOWN if text == model.get("unk_token") else kind
        tokens.set(id, text, kind, scores.get(text, _NEVER_MERGED))
    adds_space = any(
        step["type"] == "Prepend"
        or (step["type"] == "Metaspace" and step.get("prepend_scheme") != "never")
        for step in (*steps, *_steps(tokenizer.get("normalizer"), "normalizers"))
    )
    return _scored(tokens, adds_space)


def _scored(tokens: _Tokens, adds_space: bool) -> dict[str, object]:
    return {
        "model": "llama",
        "pre": "default",
        "scores": tokens.scores,
        "add_space_prefix": adds_space,
    }


def _merges(model: Json) -> Iterator[list[str]]:
    return (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])


def _steps(stage: Json | None, children: str) -> Iterator[Json]:
    if stage and stage["type"] == "Sequence":
        for child in stage[children]:
            yield from _steps(child, children)
    elif stage:
        yield stage


def _add_tokens(folder: Path, tokenizer: Json, settings: Json, tokens: _Tokens) -> None:
    for text, id in read_json(folder / "added_tokens.json").items():
        tokens.add(id, text, text in (settings.get("additional_special_tokens") or ()))
    for token in tokenizer.get("added_tokens") or ():
        tokens.add(token["id"], token["content"], token.get("special", False))
    for id, token in (settings.get("added_tokens_decoder") or {}).items():
        tokens.add(int(id), token["content"], token.get("special", False))


def _special_ids(folder: Path, settings: Json, tokens: _Tokens) -> dict[str, object]:
    config, generation = read_json(folder / CONFIG), read_json(folder / "generation_config.json")
    config = (config.get("text_config") or {}) | config
    id_of, size = {text: id for id, text in enumerate(tokens.texts)}, len(tokens.texts)

    def candidates(name: str) -> list[int]:
        token = settings.get(f"{name}_token")
        ids = [id_of.get(token["content"] if isinstance(token, dict) else token or "")]
        for source in (config, generation):
            stated = source.get(f"{name}_token_id")
            ids += stated if isinstance(stated, list) else [stated]
        return [id for id in dict.fromkeys(ids) if isinstance(id, int) and 0 <= id < size]

    keys: dict[str, object] = {}
    # A model may have several end tokens, and readers stop at any of GGUF's three.
    places = {"bos": ["bos"], "eos": ["eos", "eot", "eom"], "unk": ["unknown"], "pad": ["padding"]}
    for name, slots in places.items():
        keys |= {f"{slot}_token_id": id for slot, id in zip(slots, candidates(name), strict=False)}
    return keys


def _adds_bos(tokenizer: Json, settings: Json, usual: bool) -> bool:
    if isinstance(settings.get("add_bos_token"), bool):
        return bool(settings["add_bos_token"])
    for step in _steps(tokenizer.get("post_processor"), "processors"):
        if step["type"] == "TemplateProcessing":
            return "SpecialToken" in step["single"][0]
    return usual


def _chat_template(folder: Path, settings: Json) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_bytes(path).decode("utf-8-sig")
    template = {**settings, **read_json(folder / "chat_template.json")}.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    return template if isinstance(template, str) else None
