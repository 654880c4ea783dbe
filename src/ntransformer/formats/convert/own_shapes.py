"""What the families with mechanisms of their own add to the sizes that all have."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType

import numpy as np

from ntransformer.formats.architectures.gemma import Gemma, Proportional
from ntransformer.formats.architectures.inkling import Inkling, Loop
from ntransformer.formats.architectures.latent import Latent
from ntransformer.formats.architectures.shape import Shape
from ntransformer.formats.architectures.streams import Indexer, Ngrams, Streams
from ntransformer.formats.convert.settings import Settings


def _with_latent(config: Settings, shape: Shape) -> Shape:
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


def _as_gemma(config: Settings, shape: Shape) -> Shape:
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


def _with_streams(config: Settings, shape: Shape) -> Shape:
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


def _as_inkling(config: Settings, shape: Shape) -> Shape:
    if (config.folder / "hf_quant_config.json").exists():
        raise config.unsupported("its experts are already quantized. Get a GGUF of it instead")
    config.one_of("scoring_func", "sigmoid")
    sizes = {"num_attention_heads": shape.heads, "num_key_value_heads": shape.kv_heads}
    for key, size in (sizes | {"head_dim": shape.head_size}).items():
        config.one_of(f"swa_{key}", size)
    sliding = config.layers_of("hybrid_sliding")
    if sliding is None:
        if not isinstance(local := config.get("local_layer_ids"), list):
            raise config.damaged("it has neither layer_types nor local_layer_ids")
        sliding = [layer in local for layer in range(shape.layers)]
    loop = None
    if config.architecture == "inkling2_loop":
        section, keys = config.within("loop_config"), ("num_passes", "gate_rank")
        if config.section("loop_config"):
            loop = Loop(*map(section.count, ("core_start", "core_end", *keys)))
        else:
            keys_now = ("layer_index_start", "layer_index_end", *keys)
            loop = Loop(*(config.count(f"loop_{key}") for key in keys_now))
    tokens = config.count("unpadded_vocab_size", shape.vocabulary, limit=shape.vocabulary)
    inkling = Inkling(
        tuple(sliding[: shape.layers]),
        window=config.count("sliding_window_size"),
        extent=config.count("rel_extent"),
        block=config.count("n_layers_per_attn_res_block"),
        loop=loop,
        padding=shape.vocabulary - tokens,
        rank=config.count("d_rel"),
        taps=config.count("conv_kernel_size", config.count("sconv_kernel_size", 4)),
        head_limit=config.real("qk_l2_clip_threshold"),
        bias_limit=config.real("rel_l2_clip_threshold"),
        growth=config.real("log_scaling_alpha"),
        period=config.count("log_scaling_n_floor"),
        caps=(config.real("mlp_gate_softcap"), config.real("mlp_up_softcap")),
    )
    settings = {
        "expert_weights_scale": config.real("route_scale"),
        "final_logit_softcapping": config.real("final_logit_softcapping"),
    }
    context = config.count("max_position_embeddings", config.count("model_max_length", 1 << 20))
    return replace(shape, context=context, inkling=inkling, settings=settings)


OWN_SHAPES: Mapping[str, Callable[[Settings, Shape], Shape]] = MappingProxyType(
    {
        "qwen4exp": _with_streams,
        "gemma4": _as_gemma,
        "deepseek2": _with_latent,
        **dict.fromkeys(("inkling2", "inkling2_loop"), _as_inkling),
    }
)
