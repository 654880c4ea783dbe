"""Reads the files that Ollama converts itself as if llama.cpp had converted them."""

from collections.abc import Mapping
from types import MappingProxyType

import numpy as np

_ARCHITECTURES = MappingProxyType({"gptoss": "gpt-oss", "glm4moelite": "deepseek2"})

_KEYS = MappingProxyType(
    {
        "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
        "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
        "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
        "rope.scaling_beta": "attention.temperature_scale",
    }
)

_GPT_OSS_ROLES = MappingProxyType({"attn_out": "attn_output", "ffn_norm": "post_attention_norm"})

_NOT_TEXT = ("v.", "model.vision_tower.", "mm.", "a.", "mtp.")
"""Vision, its projector, audio, and a draft head with a tensor for each expert."""

_SPLIT, _TOKENIZER, _MERGES = (f"tokenizer.ggml.{key}" for key in ("pre", "model", "merges"))
_SIGMOID = 2


def usual_metadata(metadata: Mapping[str, object]) -> dict[str, object]:
    theirs = metadata.get("general.architecture")
    if not isinstance(theirs, str):
        return dict(metadata)
    ours, found = _ARCHITECTURES.get(theirs, theirs), {}
    for key, value in metadata.items():
        own = key.removeprefix(f"{theirs}.")
        found[key if own == key else f"{ours}.{_KEYS.get(own, own)}"] = value
    if theirs == "gptoss":
        found.setdefault(f"{ours}.rope.scaling.type", "yarn")
        found[_SPLIT] = "gpt-4o"
    if theirs == "glm4moelite":
        found.setdefault(f"{ours}.expert_gating_func", _SIGMOID)
        found[_SPLIT] = "glm4"
    if theirs == "gemma4" and found.get(_TOKENIZER) == "llama" and _MERGES in found:
        found[_TOKENIZER] = "gemma4"
    found["general.architecture"] = ours
    if theirs == "mistral3" and found.get(_SPLIT) in (None, "default"):
        found[_SPLIT] = "tekken"
    heads = found.get(f"{ours}.attention.head_count_kv")
    if f"{ours}.ssm.conv_kernel" in found and isinstance(heads, np.ndarray) and heads.size:
        # Recurrent layers have none.
        found[f"{ours}.attention.head_count_kv"] = heads.max().item()
        found.setdefault(f"{ours}.attention.recurrent_layers", heads == 0)
    return found


def usual_name(architecture: str, name: str) -> str | None:
    """Of a tensor, or None if it has no part in text. `architecture` is as the file has it."""
    if name.startswith(_NOT_TEXT):
        return None
    match name.split("."):
        case ["blk", _, "ssm_dt"]:
            return f"{name}.bias"
        case ["blk", layer, "ffn_gate_inp", "per_expert_scale"]:
            return f"blk.{layer}.ffn_down_exps.scale"
        case ["blk", _, "attn_sinks"]:
            return f"{name}.weight"
        case ["blk", layer, role, ending] if architecture == "gptoss":
            return f"blk.{layer}.{_GPT_OSS_ROLES.get(role, role)}.{ending}"
    return name
