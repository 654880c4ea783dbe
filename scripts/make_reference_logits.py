"""Writes tests/models/data: a tiny random Llama 3.1 and the logits that transformers gives it.

Run it by hand, in an environment with torch and transformers. The tests need neither.
"""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM

DATA = Path(__file__).resolve().parents[1] / "tests" / "models" / "data"
LENGTH = 8300
POSITIONS = (0, 1, 2, 3, 7, 31, 32, 33, 100, 255, 256, 511, 1024, 2047, 2048, 4095, 4096, 6000)
POSITIONS += (8190, 8191, 8192, 8193, *range(8200, LENGTH, 9))
LINEAR_POSITIONS = (0, 1, 5, 17, 64, 129, 199)

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 264,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "tie_word_embeddings": False,
    "bos_token_id": 260,
    "eos_token_id": [261, 262],
}
LINEAR = {"rope_type": "linear", "factor": 4.0}

# Attention scores spread by about 4, so that a few far keys take most of the weight.
GAINS = {"q_proj": 2.0, "k_proj": 2.0, "lm_head": 2.0, "embed_tokens": 8.0}

SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def build(**changes):
    config = LlamaConfig(**json.loads(json.dumps(CONFIG | changes)))
    return LlamaForCausalLM(config).eval()


def random_weights(rng):
    weights = {}
    for name, tensor in build().state_dict().items():
        if tensor.ndim == 1:
            values = rng.uniform(0.5, 1.5, tensor.shape)
        else:
            gain = GAINS.get(name.split(".")[-2], 1.0)
            values = rng.normal(0, gain / tensor.shape[1] ** 0.5, tensor.shape)
        weights[name] = torch.from_numpy(values).to(torch.bfloat16)
    return weights


def logits(weights, tokens, positions, **changes):
    model = build(**changes)
    model.load_state_dict(weights)
    with torch.no_grad():
        ids = torch.tensor(tokens[None, : max(positions) + 1].tolist())
        return model(ids).logits[0, list(positions)].numpy()


def tokenizer():
    merges = [["Ġ", "t"], ["h", "e"], ["Ġt", "he"], ["i", "n"]]
    texts = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    controls = ["<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>"]
    split = {"type": "Split", "pattern": {"Regex": SPLIT}, "behavior": "Isolated", "invert": False}
    spell = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
    first = [{"SpecialToken": {"id": controls[0]}}, {"Sequence": {"id": "A"}}]
    return {
        "added_tokens": [
            {"id": id, "content": text, "special": True}
            for id, text in enumerate(controls, len(texts))
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, spell]},
        "post_processor": {"type": "TemplateProcessing", "single": first},
        "model": {"type": "BPE", "vocab": {t: id for id, t in enumerate(texts)}, "merges": merges},
    }


def main():
    rng = np.random.default_rng(31)
    weights = random_weights(rng)
    tokens = rng.integers(0, 260, LENGTH).astype(np.uint16)
    folder = DATA / "llama31"
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2) + "\n")
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer()) + "\n")
    np.savez_compressed(
        DATA / "llama31_logits.npz",
        tokens=tokens,
        positions=POSITIONS,
        logits=logits(weights, tokens, POSITIONS),
        linear_factor=LINEAR["factor"],
        linear_positions=LINEAR_POSITIONS,
        linear_logits=logits(weights, tokens, LINEAR_POSITIONS, rope_scaling=LINEAR),
    )


if __name__ == "__main__":
    main()
