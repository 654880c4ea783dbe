"""A Hugging Face `config.json`, as the sizes and keys of a GGUF."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from ntransformer.errors import ModelError
from ntransformer.formats import quant
from ntransformer.formats.architectures.gemma import Gemma, Proportional
from ntransformer.formats.architectures.latent import Latent
from ntransformer.formats.architectures.layouts import ATTENTION, LAYOUTS, QKV, Layout
from ntransformer.formats.architectures.shape import DeltaNet, Llama3Scaling, Mixture, Shape
from ntransformer.formats.architectures.streams import Indexer, Ngrams, Streams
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
        "granite": "granite",
        **dict.fromkeys(("granitemoe", "granitemoeshared"), "granitemoe"),
        "glm4_moe": "glm4moe",
        "gpt_oss": "gpt-oss",
    }
)
"""GGUF's name for each `model_type`."""

HYBRIDS = ("qwen35", "qwen35moe", "qwen3next", "qwen4exp")

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_GRANITE_SCALES = MappingProxyType(
    {
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    }
)
_FULL_ATTENTION = ("full_attention", "indexed_attention")
_MAX_LAYERS = 1024
_MAX_EXPERTS = 1024
_MAX_VOCABULARY = 1 << 20
_SIGMOID_GATING = 2


class _Config:
    """The text model's settings, with those of RoPE among them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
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

    def within(self, *keys: str) -> "_Config":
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
        return diagnosis.damaged(self._folder / CONFIG, fault)

    def unsupported(self, fault: str) -> ModelError:
        return ModelError(f"Cannot convert {self._folder}: {fault}.")


def read_config(folder: Path) -> Shape:
    if not (folder / CONFIG).is_file():
        if (folder / "adapter_config.json").exists():
            raise ModelError(f"{folder} is a LoRA adapter. Merge it into its base model first.")
        raise ModelError(f"{folder} has no {CONFIG}. Pass the folder of a Hugging Face model.")
    config = _Config(folder)
    if config.get("quantization_config") and not _is_mxfp4(config):
        raise ModelError(f"{folder} is already quantized. Get the model's unquantized weights.")
    config.one_of("hidden_act", "silu", "swish")
    rope_type = config.one_of("rope_type", "default", "linear", "llama3", "yarn")

    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    layers = config.count("num_hidden_layers", limit=_MAX_LAYERS)
    head_size, experts = config.count("head_dim", width // heads), _experts(config)
    shape = Shape(
        layers=layers,
        width=width,
        ffn=config.count("intermediate_size", experts.ffn if experts else None),
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_size=head_size,
        vocabulary=config.count("vocab_size", limit=_MAX_VOCABULARY),
        context=config.count("max_position_embeddings", 2048),
        tied=bool(config.get("tie_word_embeddings")),
        rope_base=config.real("rope_theta", 10_000.0),
        rope_scaling=_llama3_scaling(config) if rope_type == "llama3" else None,
        rope_dims=_rope_dims(config, head_size),
        norm_epsilon=config.real("rms_norm_eps", 1e-6),
        layout=_layout(config),
        experts=experts,
        delta_net=_delta_net(config) if config.architecture in HYBRIDS else None,
    )
    settings = _rope_scaling(config, rope_type) | _window(config, shape) | _own_settings(config)
    shape = replace(shape, settings=settings)
    own = {"qwen4exp": _with_streams, "gemma4": _as_gemma, "deepseek2": _with_latent}
    return own[config.architecture](config, shape) if config.architecture in own else shape


def _with_latent(config: _Config, shape: Shape) -> Shape:
    config.one_of("rope_interleave", True)
    config.one_of("scoring_func", "sigmoid")
    keys = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    latent = Latent(config.count_or_zero("q_lora_rank"), *map(config.count, keys))
    settings, key = dict(shape.settings), "rope.scaling.yarn_log_multiplier"
    if key in settings:  # In this architecture alone, the key holds a tenth of it.
        config.one_of("mscale_all_dim", 1)
        settings[key] = 0.1
    shape = replace(shape, kv_heads=1, head_size=latent.rank + latent.turning, latent=latent)
    return replace(shape, rope_dims=latent.turning, settings=settings)


def _as_gemma(config: _Config, shape: Shape) -> Shape:
    config.one_of("hidden_activation", "gelu_pytorch_tanh")
    config.one_of("vocab_size_per_layer_input", shape.vocabulary)
    sliding = (config.layers_of("sliding_attention") or [])[: shape.layers]
    if False not in sliding:
        raise config.damaged("layer_types has no layer of full attention")
    # Newer configurations list the global layers' sizes by layer.
    own = config.within("per_layer_config").within(*map(str(sliding.index(False)).zfill, (1, 2, 3)))
    wide, narrow = config.within("full_attention"), config.within("sliding_attention")
    wide.one_of("rope_type", "proportional")
    narrow.one_of("rope_type", "default")
    are_keys = bool(config.get("attention_k_eq_v"))
    kv_heads = config.count("num_global_key_value_heads", shape.kv_heads) if are_keys else None
    gemma = Gemma(
        tuple(sliding),
        shape.kv_heads,
        shape.head_size,
        are_keys,
        borrowers=config.count_or_zero("num_kv_shared_layers"),
        borrowers_ffn=2 * shape.ffn * bool(config.get("use_double_wide_mlp")),
        own_input=config.count_or_zero("hidden_size_per_layer_input"),
    )
    settings = {
        "attention.sliding_window": config.count("sliding_window"),
        "rope.freq_base_swa": narrow.real("rope_theta"),
    }
    if config.get("final_logit_softcapping"):
        settings["final_logit_softcapping"] = config.real("final_logit_softcapping")
    return replace(
        shape,
        kv_heads=own.count("num_key_value_heads", kv_heads or shape.kv_heads),
        head_size=own.count("head_dim", config.count("global_head_dim", 512)),
        rope_base=wide.real("rope_theta"),
        rope_scaling=Proportional(wide.real("partial_rotary_factor", limit=1)),
        rope_dims=None,
        gemma=gemma,
        settings=settings,
    )


def _with_streams(config: _Config, shape: Shape) -> Shape:
    """The n-gram table's hashes are among the tensors, and are added from there."""
    if config.get("output_gate_type") != "sigmoid":
        raise config.unsupported("GGUF has no key for an output_gate_type other than sigmoid")
    config.one_of("norm_topk_prob", True)
    config.one_of("indexer_kv_heads", 1)
    keys = ("n_heads", "head_dim", "budget", "compress_ratio")
    shape = replace(
        shape,
        streams=Streams(config.count("hc_count", limit=64), config.count("hc_lowrank")),
        indexer=Indexer(*(config.count(f"indexer_{key}", limit=1 << 20) for key in keys)),
    )
    match config.get("ple_layer_ids", []), np.ravel(config.get("eos_token_id", [])).tolist():
        case [], _:
            return shape
        case [int(layer)], [int(end), *_] if 0 < layer <= shape.layers and end >= 0:
            heads = max(1, config.count("ngram_size") - 1) * config.count("heads_per_ngram")
            size = config.count("ple_embed_dim", shape.width) // heads
            taps = config.count("ple_conv_kernel_size")
            return replace(shape, ngrams=Ngrams(layer - 1, size, end, taps=taps))
    raise config.unsupported("it needs one layer in ple_layer_ids, and an eos_token_id")


def _is_mxfp4(config: _Config) -> bool:
    method = config.section("quantization_config").get("quant_method")
    return config.architecture == "gpt-oss" and method == "mxfp4"


def _layout(config: _Config) -> Layout:
    layout = LAYOUTS[config.architecture]
    if config.get("attention_bias") and not layout.biased:
        layout = replace(layout, biased=QKV if layout.architecture == "glm4moe" else ATTENTION)
    if layout.branch_norms:
        config.one_of("hidden_activation", "silu")
        config.one_of("post_norm_eps", 1e-8)
        layout = replace(layout, query_gain=config.real("qk_scale_factor"))
    return replace(layout, head_norms=True) if config.get("use_qk_norm") else layout


def _experts(config: _Config) -> Mixture | None:
    key = next((key for key in _EXPERT_COUNTS if config.get(key)), None)
    if key is None:
        return None
    config.one_of("decoder_sparse_step", 1)
    config.one_of("mlp_only_layers", [])
    config.one_of("swiglu_limit", 7.0)
    own_size = config.get("moe_intermediate_size") is not None
    ffn = config.count("moe_intermediate_size" if own_size else "intermediate_size")
    return Mixture(
        count=config.count(key, limit=_MAX_EXPERTS),
        used=config.count(
            "top_k_experts" if config.get("top_k_experts") else "num_experts_per_tok"
        ),
        ffn=ffn,
        shared_ffn=config.count_or_zero("shared_expert_intermediate_size")
        or config.count_or_zero("shared_intermediate_size")
        or config.count_or_zero("n_shared_experts") * ffn,
        dense_layers=config.count_or_zero("first_k_dense_replace"),
        type=quant.MXFP4 if _is_mxfp4(config) else None,
    )


def _delta_net(config: _Config) -> DeltaNet:
    size, recurrent = config.count("linear_key_head_dim"), config.layers_of("linear_attention")
    config.one_of("linear_value_head_dim", size)
    delta_net = DeltaNet(
        key_heads=config.count("linear_num_key_heads"),
        heads=config.count("linear_num_value_heads"),
        head_size=size,
        taps=config.count("linear_conv_kernel_dim"),
        attention_every=[*recurrent, False].index(False) + 1
        if recurrent
        else config.count("full_attention_interval", 4),
        grouped=config.architecture == "qwen3next",
    )
    if delta_net.heads % delta_net.key_heads:
        raise config.damaged("its DeltaNet heads do not share their keys evenly")
    if any(delta_net.is_recurrent(layer) != stated for layer, stated in enumerate(recurrent or ())):
        raise config.unsupported("its attention layers do not come at even intervals")
    return delta_net


def _rope_dims(config: _Config, head_size: int) -> int:
    usual = {"glm4moe": 0.5, **dict.fromkeys(HYBRIDS, 0.25)}.get(config.architecture)
    if usual is None:
        config.one_of("partial_rotary_factor", 1)
    dims = int(head_size * config.real("partial_rotary_factor", usual or 1, limit=1))
    if dims % 2 or not dims:
        raise config.damaged(f"RoPE cannot pair {dims} values of a head")
    return dims


def _llama3_scaling(config: _Config) -> Llama3Scaling:
    return Llama3Scaling(
        factor=config.real("factor"),
        low_turns=config.real("low_freq_factor", 1.0),
        high_turns=config.real("high_freq_factor", 4.0),
        original_context=config.count("original_max_position_embeddings", 8192),
    )


def _rope_scaling(config: _Config, rope_type: str) -> dict[str, object]:
    if rope_type not in ("linear", "yarn"):
        return {}
    factor = config.real("factor")
    keys: dict[str, object] = {"type": rope_type, "factor": factor}
    if rope_type == "yarn":
        # No key records this, so it must be what the family's files imply.
        config.one_of("truncate", config.architecture != "gpt-oss")
        context = config.count("max_position_embeddings", 2048)
        keys["original_context_length"] = config.count("original_max_position_embeddings", context)
        for name, usual in (("beta_fast", 32.0), ("beta_slow", 1.0)):
            if (beta := config.real(name, usual)) != usual:
                keys[f"yarn_{name}"] = beta
        if config.get("attention_factor"):
            # The key that llama.cpp reads multiplies the usual magnitude.
            usual = 1 + 0.1 * math.log(max(factor, 1.0))
            keys["attn_factor"] = config.real("attention_factor") / usual
        elif config.get("mscale") and config.get("mscale_all_dim"):
            config.one_of("mscale", 1)
            keys["yarn_log_multiplier"] = config.real("mscale_all_dim")
    return {f"rope.scaling.{key}": value for key, value in keys.items()}


def _window(config: _Config, shape: Shape) -> dict[str, object]:
    # Qwen's configurations name a window even when they switch it off.
    has_switch = config.architecture.startswith(("qwen", "smollm3"))
    if not config.get("sliding_window") or (has_switch and not config.get("use_sliding_window")):
        return {}
    keys: dict[str, object] = {"attention.sliding_window": config.count("sliding_window")}
    layers, alternates = range(shape.layers), config.architecture == "gpt-oss"
    windowed = config.layers_of("sliding_attention")
    if windowed is None and config.architecture in ("qwen2", "qwen3"):
        windowed = [layer >= config.count_or_zero("max_window_layers", 28) for layer in layers]
    if windowed and config.architecture == "muse-glimmer":
        return keys | {"attention.sliding_window_pattern": np.array(windowed)}
    if windowed and windowed != [not (alternates and layer % 2) for layer in layers]:
        keys["attention.sliding_window_pattern"] = np.array(windowed)
    return keys


def _own_settings(config: _Config) -> dict[str, object]:
    match config.architecture:
        case "mistral3" if config.get("llama_4_scaling_beta"):
            return {"attention.temperature_scale": config.real("llama_4_scaling_beta")}
        case "smollm3":
            turning = [
                int((layer + 1) % 4 > 0) for layer in range(config.count("num_hidden_layers"))
            ]
            config.one_of("no_rope_layers", turning)
            config.one_of("no_rope_layer_interval", 4)
        case "muse-glimmer":
            sliding = config.layers_of("sliding_attention") or ()
            config.one_of(
                "layer_rope_theta", [config.real("rope_theta") * each for each in sliding]
            )
            return {
                "logit_scale": config.real("output_multiplier"),
                "final_logit_softcapping": config.real("final_logit_softcapping"),
            }
        case "qwen3moe" | "qwen3next":
            return {"expert_weights_norm": bool(config.get("norm_topk_prob"))}
        case "qwen35" | "qwen35moe" | "qwen4exp":
            sections = config.get("mrope_section", [11, 11, 10])
            match sections:
                case [int(), int(), int()] if 0 <= min(sections) <= max(sections) < 256:
                    return {"rope.dimension_sections": np.array([*sections, 0], np.int32)}
            raise config.damaged("mrope_section is not three counts")
        case "granite" | "granitemoe":
            return {key: config.real(source, 1.0) for key, source in _GRANITE_SCALES.items()}
        case "glm4moe" | "deepseek2":
            groups = {
                "count": config.count("n_group", 1),
                "used_count": config.count("topk_group", 1),
            }
            return {
                **{f"expert_group_{key}": n for key, n in groups.items() if groups["count"] > 1},
                "expert_shared_count": config.count_or_zero("n_shared_experts"),
                "expert_gating_func": _SIGMOID_GATING,
                "expert_weights_norm": bool(config.get("norm_topk_prob", True)),
                "expert_weights_scale": config.real("routed_scaling_factor", 1.0),
            }
    return {}
