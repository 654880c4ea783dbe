"""A Hugging Face `config.json`, as the sizes and keys of a GGUF."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ntransformer.errors import ModelError
from ntransformer.formats import diagnosis
from ntransformer.formats.checkpoint import CONFIG, read_json
from ntransformer.formats.shape import Llama3Scaling, Shape

MODEL_TYPES = ("llama", "mistral")

_MAX_LAYERS = 1024
_MAX_VOCABULARY = 1 << 20


@dataclass(frozen=True, slots=True)
class Config:
    shape: Shape
    metadata: Mapping[str, object]


class _Numbers:
    def __init__(self, path: Path, values: Mapping[str, Any]) -> None:
        self._path = path
        self._values = values

    def real(self, key: str, default: float | None = None, limit: int = 1 << 40) -> float:
        value = self._values.get(key)
        value = default if value is None else value
        if not isinstance(value, int | float) or not 0 < value <= limit:
            found = "missing" if value is None else f"{value!r:.40}"
            raise diagnosis.damaged(
                self._path, f"{key} is {found}, where a positive number up to {limit:,} is needed"
            )
        return float(value)

    def count(self, key: str, default: int | None = None, limit: int = 1 << 31) -> int:
        return max(1, round(self.real(key, default, limit)))


def read_config(folder: Path) -> Config:
    path = folder / CONFIG
    if not path.is_file():
        if (folder / "adapter_config.json").exists():
            raise ModelError(f"{folder} is a LoRA adapter. Merge it into its base model first.")
        raise ModelError(f"{folder} has no {CONFIG}. Pass the folder of a Hugging Face model.")
    config = read_json(path)
    # Version 5 of transformers moved rope_theta and rope_scaling into rope_parameters.
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise diagnosis.damaged(path, "its RoPE settings are not an object")
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    _check_supported(folder, config | rope, rope_type)

    numbers = _Numbers(path, config | rope)
    width, heads = numbers.count("hidden_size"), numbers.count("num_attention_heads")
    context = numbers.count("max_position_embeddings", 2048)
    if config["model_type"] == "mistral":
        # GGUF's llama has no sliding window, and within the window it needs none.
        context = min(context, numbers.count("sliding_window", context))
    shape = Shape(
        layers=numbers.count("num_hidden_layers", limit=_MAX_LAYERS),
        width=width,
        ffn=numbers.count("intermediate_size"),
        heads=heads,
        kv_heads=numbers.count("num_key_value_heads", heads),
        head_size=numbers.count("head_dim", width // heads),
        vocabulary=numbers.count("vocab_size", limit=_MAX_VOCABULARY),
        context=context,
        tied=bool(config.get("tie_word_embeddings")),
        rope_base=numbers.real("rope_theta", 10_000.0),
        rope_scaling=_llama3_scaling(numbers) if rope_type == "llama3" else None,
        norm_epsilon=numbers.real("rms_norm_eps", 1e-6),
    )
    if shape.head_size % 2:
        raise diagnosis.damaged(path, f"RoPE cannot pair the {shape.head_size} values of a head")
    metadata = shape.metadata()
    if rope_type == "linear":
        metadata["llama.rope.scaling.type"] = "linear"
        metadata["llama.rope.scaling.factor"] = numbers.real("factor")
    return Config(shape, metadata)


def _llama3_scaling(numbers: _Numbers) -> Llama3Scaling:
    return Llama3Scaling(
        factor=numbers.real("factor"),
        low_turns=numbers.real("low_freq_factor", 1.0),
        high_turns=numbers.real("high_freq_factor", 4.0),
        original_context=numbers.count("original_max_position_embeddings", 8192),
    )


def _check_supported(folder: Path, config: Mapping[str, Any], rope_type: object) -> None:
    if config.get("quantization_config"):
        raise ModelError(f"{folder} is already quantized. Get the model's unquantized weights.")
    settings: tuple[tuple[str, object, tuple[object, ...]], ...] = (
        ("architecture", config.get("model_type"), MODEL_TYPES),
        ("RoPE scaling", rope_type, ("default", "linear", "llama3")),
        ("activation", config.get("hidden_act", "silu"), ("silu", "swish")),
        ("partial_rotary_factor", config.get("partial_rotary_factor") or 1, (1,)),
    )
    for what, found, supported in settings:
        if found not in supported:
            raise ModelError(
                f"Cannot convert {folder}: its {what} is {found!r:.40}; "
                f"supported: {', '.join(map(str, supported))}."
            )
