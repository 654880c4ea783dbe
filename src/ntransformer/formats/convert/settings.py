"""The values of a Hugging Face `config.json`, each checked as it is read."""

import copy
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from ntransformer.errors import ModelError
from ntransformer.formats.convert.checkpoint import CONFIG, read_json
from ntransformer.formats.gguf import diagnosis

ARCHITECTURES: Mapping[str, str] = MappingProxyType(
    {
        **dict.fromkeys(("llama", "mistral", "ministral", "mixtral"), "llama"),
        **dict.fromkeys(("mistral3", "ministral3"), "mistral3"),
        "qwen2": "qwen2",
        "qwen3": "qwen3",
        "qwen3_moe": "qwen3moe",
        **dict.fromkeys(("qwen3_5", "qwen3_5_text"), "qwen35"),
        **dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), "qwen35moe"),
        "qwen3_next": "qwen3next",
        **dict.fromkeys(("qwen4_exp", "qwen4_exp_text", "qwen4_moe", "qwen4_moe_text"), "qwen4exp"),
        "smollm3": "smollm3",
        **dict.fromkeys(("muse_glimmer", "muse_glimmer_text"), "muse-glimmer"),
        **dict.fromkeys(("gemma4", "gemma4_text"), "gemma4"),
        **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), "deepseek2"),
        **dict.fromkeys(("inkling2", "inkling2_text"), "inkling2"),
        **dict.fromkeys(("inkling2_loop", "inkling2_loop_text"), "inkling2_loop"),
        "granite": "granite",
        **dict.fromkeys(("granitemoe", "granitemoeshared"), "granitemoe"),
        "glm4_moe": "glm4moe",
        "gpt_oss": "gpt-oss",
    }
)
"""GGUF's name for each `model_type`."""

_FULL_ATTENTION = ("full_attention", "indexed_attention", "hybrid")


class Settings:
    """The text model's settings, with those of RoPE among them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._values = read_json(folder / CONFIG)
        self.architecture = ARCHITECTURES[self.one_of("model_type", *ARCHITECTURES)]
        self._values |= self.section("text_config")
        self.one_of("model_type", *ARCHITECTURES)
        # Version 5 of transformers moved rope_theta and rope_scaling into rope_parameters.
        rope = self.section("rope_parameters") | self.section("rope_scaling")
        self._values |= rope | {"rope_type": rope.get("rope_type") or rope.get("type")}

    def get(self, key: str, default: object = None) -> Any:
        value = self._values.get(key)
        return default if value is None else value

    def section(self, key: str) -> dict[str, Any]:
        if not isinstance(value := self.get(key, {}), dict):
            raise self.damaged(f"{key} is not an object")
        return value

    def within(self, *keys: str) -> "Settings":
        """The first of those sections that is there, or an empty one."""
        inner = copy.copy(self)
        inner._values = next(filter(None, map(self.section, keys)), {})
        return inner

    def real(self, key: str, default: float | None = None, limit: int = 1 << 40) -> float:
        value = self.get(key, default)
        if not isinstance(value, int | float) or not 0 < value <= limit:
            found = "missing" if value is None else f"{value!r:.40}"
            raise self.damaged(
                f"{key} is {found}, where a positive number up to {limit:,} is needed"
            )
        return float(value)

    def count(self, key: str, default: int | None = None, limit: int = 1 << 31) -> int:
        return max(1, round(self.real(key, default, limit)))

    def count_or_zero(self, key: str, default: int = 0) -> int:
        return self.count(key, default) if self.get(key, default) else 0

    def one_of(self, key: str, *supported: object) -> Any:
        """The first that is supported stands in for an absent value, except of `model_type`."""
        found = self.get(key, None if key == "model_type" else supported[0])
        if found not in supported:
            raise self.unsupported(
                f"its {key} is {found!r:.40}; supported: {', '.join(map(str, supported))}"
            )
        return found

    def layers_of(self, kind: str) -> list[bool] | None:
        """Whether each layer is of that kind instead of full attention, if the file lists them."""
        kinds = self.get("layer_types")
        if kinds is None:
            return None
        if not isinstance(kinds, list) or len(kinds) < self.count("num_hidden_layers"):
            raise self.damaged("layer_types does not list every layer")
        if others := [each for each in kinds if each not in (kind, *_FULL_ATTENTION)]:
            raise self.unsupported(f"it has layers of the type {others[0]!r:.40}")
        return [each == kind for each in kinds]

    def damaged(self, fault: str) -> ModelError:
        return diagnosis.damaged(self.folder / CONFIG, fault)

    def unsupported(self, fault: str) -> ModelError:
        return ModelError(f"Cannot convert {self.folder}: {fault}.")
