"""A Hugging Face `config.json`, as the sizes and keys of a GGUF."""

import math
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

import numpy as np

from ntransformer.errors import ModelError
from ntransformer.formats import quant
from ntransformer.formats.architectures.layouts import ATTENTION, LAYOUTS, QKV, Layout
from ntransformer.formats.architectures.shape import DeltaNet, Llama3Scaling, Mixture, Shape
from ntransformer.formats.convert.checkpoint import CONFIG
from ntransformer.formats.convert.own_shapes import OWN_SHAPES
from ntransformer.formats.convert.settings import Settings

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
_MAX_LAYERS = 1024
_MAX_EXPERTS = 1024
_MAX_VOCABULARY = 1 << 20
_SIGMOID_GATING = 2


def read_config(folder: Path) -> Shape:
    if not (folder / CONFIG).is_file():
        if (folder / "adapter_config.json").exists():
            raise ModelError(f"{folder} is a LoRA adapter. Merge it into its base model first.")
        raise ModelError(f"{folder} has no {CONFIG}. Pass the folder of a Hugging Face model.")
    config = Settings(folder)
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
    own = OWN_SHAPES.get(config.architecture)
    return own(config, shape) if own else shape


def _is_mxfp4(config: Settings) -> bool:
    method = config.section("quantization_config").get("quant_method")
    return config.architecture == "gpt-oss" and method == "mxfp4"


def _layout(config: Settings) -> Layout:
    layout = LAYOUTS[config.architecture]
    if config.get("attention_bias") and not layout.biased:
        layout = replace(layout, biased=QKV if layout.architecture == "glm4moe" else ATTENTION)
    if layout.branch_norms:
        config.one_of("hidden_activation", "silu")
        config.one_of("post_norm_eps", 1e-8)
        layout = replace(layout, query_gain=config.real("qk_scale_factor"))
    return replace(layout, head_norms=True) if config.get("use_qk_norm") else layout


def _experts(config: Settings) -> Mixture | None:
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


def _delta_net(config: Settings) -> DeltaNet:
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


def _rope_dims(config: Settings, head_size: int) -> int:
    usual = {"glm4moe": 0.5, **dict.fromkeys(HYBRIDS, 0.25)}.get(config.architecture)
    if usual is None:
        config.one_of("partial_rotary_factor", 1)
    dims = int(head_size * config.real("partial_rotary_factor", usual or 1, limit=1))
    if dims % 2 or not dims:
        raise config.damaged(f"RoPE cannot pair {dims} values of a head")
    return dims


def _llama3_scaling(config: Settings) -> Llama3Scaling:
    return Llama3Scaling(
        factor=config.real("factor"),
        low_turns=config.real("low_freq_factor", 1.0),
        high_turns=config.real("high_freq_factor", 4.0),
        original_context=config.count("original_max_position_embeddings", 8192),
    )


def _rope_scaling(config: Settings, rope_type: str) -> dict[str, object]:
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


def _window(config: Settings, shape: Shape) -> dict[str, object]:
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


def _own_settings(config: Settings) -> dict[str, object]:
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
