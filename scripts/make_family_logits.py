"""Writes the logits that transformers gives a tiny random model of each family.

Run `python -m scripts.make_family_logits [NAME ...]` by hand from the repository's root, with
torch and transformers installed. The tests need neither: they make the same weights from seeds.
"""

import copy
import json
import string
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.models.checkpoints import LLAMA31
from tests.models.seeded import LOGITS, RECIPES, write_checkpoint

LENGTH = 32
MARGIN = 0.12
"""The least lead of a chosen expert over the others, in spreads of the router's scores."""
INDEX_MARGIN = 0.03
"""The same for a chosen block, as a share of its score."""

BASE = {
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 264,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 260,
    "eos_token_id": 261,
    "pad_token_id": None,
    "tie_word_embeddings": False,
}
NARROW = {"hidden_size": 64, "head_dim": 32}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10_000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3}
QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
GRANITE = {
    "attention_multiplier": 0.11,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.25,
}
GPT_OSS = NARROW | EXPERTS | {"sliding_window": 8, "rope_parameters": YARN | {"truncate": False}}
GLM = NARROW | {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.7,
    "attention_bias": True,
    "num_nextn_predict_layers": 1,
}
QWEN35 = NARROW | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "full_attention_interval": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
QWEN3_NEXT = QWEN35 | {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000.0,
        "partial_rotary_factor": 0.5,
    },
    "norm_topk_prob": True,
}
QWEN4 = {
    "shared_expert_intermediate_size": 64,
    "output_gate_type": "sigmoid",
    "hc_lowrank": 32,
    "ple_layer_ids": [2],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "split_ngram_parts": 2,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
    "eos_token_id": 65,  # A letter, so that the text has some.
}
GEMMA = NARROW | {
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 64,
    "sliding_window": 8,
    "final_logit_softcapping": 6.0,
    "tie_word_embeddings": True,
    "vocab_size_per_layer_input": 264,
}
SMALL_GEMMA = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
}
GEMMA_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 32,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
LATENT = {
    "hidden_size": 64,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.7,
    "rms_norm_eps": 1e-6,
}
GROUPED = {
    "n_group": 4,
    "topk_group": 2,
    "q_lora_rank": None,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
MUSE = {
    "num_hidden_layers": 4,
    "sliding_window": 8,
    "qk_scale_factor": 1.6,
    "output_multiplier": 1.3,
    "final_logit_softcapping": 6.0,
}
INKLING = NARROW | {
    "layer_types": ["hybrid_sliding", "hybrid"],
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "swa_head_dim": 32,
    "sliding_window_size": 8,
    "rel_extent": 12,
    "log_scaling_n_floor": 8,
    "log_scaling_alpha": 0.4,
    "qk_l2_clip_threshold": 6.0,
    "rel_l2_clip_threshold": 4.0,
    "n_layers_per_attn_res_block": 2,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "intermediate_size": 32,
    "route_scale": 1.7,
    "final_logit_softcapping": 6.0,
    "vocab_size": 272,
    "unpadded_vocab_size": 264,
    "rms_norm_eps": 1e-6,
}
LOOP = {
    "num_hidden_layers": 4,
    "layer_types": ["hybrid_sliding", "hybrid"] * 2,
    "n_layers_per_attn_res_block": 1,
    "loop_layer_index_start": 1,
    "loop_layer_index_end": 3,
    "loop_gate_rank": 32,
}
MINISTRAL3 = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}

MODELS = {
    "mistral": ("mistral", NARROW | {"sliding_window": 8}),
    "mixtral": ("mixtral", NARROW | EXPERTS),
    "mistral3": ("ministral3", NARROW | {"rope_parameters": MINISTRAL3}),
    "qwen2": ("qwen2", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", NARROW),
    "qwen3-windowed": (
        "qwen3",
        NARROW | {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    ),
    "qwen3moe": ("qwen3_moe", NARROW | QWEN_EXPERTS | {"norm_topk_prob": True}),
    "granite": ("granite", GRANITE | {"attention_bias": True}),
    "granitemoe": ("granitemoe", GRANITE | EXPERTS | {"tie_word_embeddings": True}),
    "granitemoe-shared": ("granitemoeshared", GRANITE | EXPERTS | {"shared_intermediate_size": 64}),
    "glm4moe": ("glm4_moe", GLM | {"use_qk_norm": True}),
    "glm4moe-air": ("glm4_moe", GLM | {"norm_topk_prob": False, "n_shared_experts": 2}),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "gpt-oss-mxfp4": ("gpt_oss", GPT_OSS),
    "gemma4": ("gemma4_text", GEMMA | SMALL_GEMMA),
    "gemma4-moe": ("gemma4_text", GEMMA | GEMMA_EXPERTS),
    "deepseek2": (
        "glm4_moe_lite",
        LATENT | {"num_nextn_predict_layers": 1, "scoring_func": "sigmoid"},
    ),
    "deepseek2-grouped": ("deepseek_v3", LATENT | GROUPED),
    "inkling2": ("inkling2_text", INKLING),
    "inkling2-loop": ("inkling2_loop_text", INKLING | LOOP),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "hidden_size": 64}),
    "muse-glimmer": ("muse_glimmer_text", NARROW | MUSE),
    "qwen3next": (
        "qwen3_next",
        QWEN3_NEXT | QWEN_EXPERTS | {"shared_expert_intermediate_size": 64},
    ),
    "qwen4exp": ("qwen4_exp_text", QWEN35 | QWEN_EXPERTS | QWEN4),
    "qwen35": ("qwen3_5_text", QWEN35),
    "qwen35moe": (
        "qwen3_5_moe_text",
        QWEN35 | QWEN_EXPERTS | {"shared_expert_intermediate_size": 64},
    ),
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 2}
MULTIMODAL = {
    "mistral3": ("mistral3", VISION | {"num_hidden_layers": 1, "num_attention_heads": 1}),
    "muse-glimmer": ("muse_glimmer", VISION | {"num_hidden_layers": 1, "num_attention_heads": 1}),
    "qwen35moe": (
        "qwen3_5_moe",
        VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 64, "num_position_embeddings": 4},
    ),
}


def loader(name):
    if name in MULTIMODAL:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def describe(name, folder):
    """The configuration and the tensors, as transformers saves them."""
    kind, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(BASE | settings))
    if name in MULTIMODAL:
        kind, vision = MULTIMODAL[name]
        config = transformers.AutoConfig.for_model(
            kind, text_config=config.to_dict(), vision_config=vision, tie_word_embeddings=False
        )
    loader(name).from_config(config).save_pretrained(folder)
    saved = load_file(folder / "model.safetensors")
    tensors = {n: list(t.shape) for n, t in saved.items() if t.is_floating_point()}
    # Published checkpoints have the older word.
    text = (folder / "config.json").read_text().replace("indexed_attention", "full_attention")
    recipe = {"config": json.loads(text), "tensors": tensors}
    if constants := {n: t.tolist() for n, t in saved.items() if n not in tensors}:
        recipe["constants"] = constants
    if name.endswith("mxfp4"):
        recipe["config"]["quantization_config"] = {"quant_method": "mxfp4"}
        for stack in [n for n in tensors if n.endswith("_proj")]:
            count, columns, rows = tensors.pop(stack)
            tensors[f"{stack}_blocks"] = [count, rows, columns // 32, 16]
            tensors[f"{stack}_scales"] = [count, rows, columns // 32]
    return recipe


def add_prediction_layer(recipe):
    """Published checkpoints have one, which transformers neither saves nor runs."""
    config, tensors = recipe["config"], recipe["tensors"]
    text = config.get("text_config", config)
    layers, width = text["num_hidden_layers"], text["hidden_size"]
    if config["model_type"].startswith("glm4_moe"):
        outer = layer = f"model.layers.{layers}."
        names = ("eh_proj", "enorm", "hnorm", "shared_head.norm")
    elif config["model_type"].startswith(("qwen3_5", "qwen3_next")):
        outer, layer = "mtp.", "mtp.layers.0."
        names = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    elif config["model_type"].startswith("qwen4"):
        outer, layer, names = "mtp.", "mtp.layers.0.", ()
    else:
        return
    last = f".layers.{layers - 1}."
    tensors |= {layer + n.split(last)[1]: shape for n, shape in tensors.items() if last in n}
    if not names:
        tensors |= {
            outer + n.removeprefix("model."): s for n, s in tensors.items() if "_mixer." in n
        }
        tensors |= {f"mtp.fc_{name}.weight": [width, width] for name in ("embedding", "hidden")}
        tensors["mtp.pre_fc_norm_embedding.weight"] = [width]
        tensors["mtp.pre_fc_norm_hidden.weight"] = [text["hc_count"] * width]
        return
    tensors[f"{outer}{names[0]}.weight"] = [width, 2 * width]
    tensors |= {f"{outer}{name}.weight": [width] for name in names[1:]}


def unpack_mxfp4(folder):
    tensors = load_file(folder / "model.safetensors")
    for stack in [n.removesuffix("_blocks") for n in tensors if n.endswith("_blocks")]:
        packed = tensors.pop(f"{stack}_blocks"), tensors.pop(f"{stack}_scales")
        tensors[stack] = convert_moe_packed_tensors(*packed).float().contiguous()
    save_file({n: t.clone() for n, t in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))


def run(model, tokens):
    """The logits, and the positions at which rounding could change a choice."""
    topk, close = torch.topk, np.zeros(len(tokens), bool)

    def watched(scores, k, *arguments, **options):
        if scores.shape in ((len(tokens), 8), (len(tokens), 4)) and k < scores.shape[1]:
            ranked = scores.sort(descending=True).values
            spread = scores.nan_to_num(neginf=0).std(1)
            close[:] |= (ranked[:, k - 1] - ranked[:, k] < MARGIN * spread).numpy()
        if scores.shape[:-1] == (1, len(tokens)) and k < scores.shape[-1]:  # An indexer's.
            last, next_one = scores[0].sort(descending=True).values[:, k - 1 : k + 1].T
            close[:] |= ((next_one >= 0) & (last - next_one <= INDEX_MARGIN * last)).numpy()
        return topk(scores, k, *arguments, **options)

    with torch.no_grad(), mock.patch("torch.topk", watched):
        return model(torch.tensor([tokens])).logits[0].numpy(), np.flatnonzero(close)


def main():
    vocabulary = json.loads((LLAMA31 / "tokenizer.json").read_text())["model"]["vocab"]
    # None of these merge, so the tokens can be given to llama.cpp as text.
    letters = [vocabulary[letter] for letter in string.ascii_uppercase + string.digits]
    recipes, results = json.loads(RECIPES.read_text()), dict(np.load(LOGITS))
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            recipe = recipes[name] = describe(name, Path(scratch) / "saved")
            add_prediction_layer(recipe)
            folder = write_checkpoint(Path(scratch) / "seeded", recipe)
            if name.endswith("mxfp4"):
                unpack_mxfp4(folder)
            model, report = loader(name).from_pretrained(
                folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
            )
            assert not report["missing_keys"], report
            rng = np.random.default_rng(0)
            tokens = rng.choice(letters, LENGTH)
            logits, close = run(model, tokens.tolist())
            while len(close):
                tokens[close] = rng.choice(letters, len(close))
                logits, close = run(model, tokens.tolist())
        results |= {name: logits, f"{name}.tokens": tokens.astype(np.uint16)}
    lines = (f"{json.dumps(name)}: {json.dumps(recipe)}" for name, recipe in recipes.items())
    RECIPES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    np.savez_compressed(LOGITS, **results)


if __name__ == "__main__":
    main()
