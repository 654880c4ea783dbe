"""Tiny checkpoints of every family. Only their tensors' names and shapes are stored.

scripts/make_family_logits.py gives transformers the same files that the tests get here.
"""

import json
import math
import shutil
import struct
import zlib

import numpy as np

from tests.models.checkpoints import DATA, LLAMA31

RECIPES = DATA / "families.json"
LOGITS = DATA / "family_logits.npz"

MERGED = {
    "qwen35moe-merged": ("qwen35moe", "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps"),
    "qwen2-merged": ("qwen2", "attn_qkv", "attn_q", "attn_k", "attn_v"),
}
"""Forms that llama.cpp's converter writes on request: the family, the new tensor and its parts."""

# The gate and up of gpt-oss must often pass their limit of 7.
_GAINS = {"q_proj": 1.5, "k_proj": 1.5, "lm_head": 2.0, "embed_tokens": 2.0, "unembed": 2.0}
# Wide open, the gates of a loop would magnify the rounding of K and V at each pass.
_GAINS |= {"gain_weight": 0.3, "forget_weight": 0.3}
_GPT_OSS_GAINS = {"gate_up_proj": 4.0, "down_proj": 0.1}


def recipes():
    return json.loads(RECIPES.read_text())


def write_checkpoint(folder, recipe):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(recipe["config"]))
    shutil.copy(LLAMA31 / "tokenizer.json", folder)
    (folder / "tokenizer_config.json").write_text('{"add_bos_token": false}')
    kind = recipe["config"]["model_type"]
    tensors = {name: _draw(kind, name, shape) for name, shape in recipe["tensors"].items()}
    tensors |= {name: np.int64(values) for name, values in recipe.get("constants", {}).items()}
    save(folder / "model.safetensors", tensors)
    return folder


def save(path, tensors):
    table, size = {"__metadata__": {"format": "pt"}}, 0
    for name, values in tensors.items():
        dtype = f"{values.dtype.kind.upper()}{8 * values.itemsize}"
        span = [size, size := size + values.nbytes]
        table[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": span}
    header = json.dumps(table).encode()
    data = b"".join(values.tobytes() for values in tensors.values())
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)


def _draw(kind, name, shape):
    # Unlike the newer generators, this one is promised never to change its numbers.
    rng = np.random.RandomState(zlib.crc32(name.encode()))
    if name.endswith("_blocks"):
        return rng.randint(0, 256, shape, np.uint8)
    if name.endswith("_scales"):
        return rng.randint(0, 2, shape, np.uint8) + np.uint8(123 if "gate_up" in name else 118)
    return _floats(kind, name, shape, rng).astype(np.float32)


def _floats(kind, name, shape, rng):
    if kind.startswith("gemma") and name.endswith(("scale", "scalar", "q_norm.weight")):
        gain = 8 if "router.scale" in name else 0.2 if "q_norm" in name else 1
        return gain * rng.uniform(0.6, 1.2, shape)
    if name.endswith("_clip.scale"):
        return rng.uniform(0.5, 1.5, shape)
    if "quer" in name and kind.startswith("inkling"):
        return rng.normal(0, 0.5, shape)
    if name.endswith(("norm.weight", "norm_1.weight", "norm_2.weight")) or ".ple.norm_" in name:
        less_one = kind.startswith(("qwen3_5", "qwen3_next", "qwen4")) and "linear_attn" not in name
        less_one |= kind.startswith("muse") and name.endswith("layernorm.weight")
        return rng.uniform(0.5, 1.5, shape) - less_one
    if name.endswith("A_log"):
        return rng.uniform(-3, 0, shape)
    if name.endswith("sinks"):
        return rng.uniform(1, 4, shape)
    if name.endswith("bias"):
        return rng.normal(0, 0.15 if "correction" in name else 0.4, shape)
    gains = _GAINS | (_GPT_OSS_GAINS if kind == "gpt_oss" else {})
    gain = gains.get(name.removesuffix(".weight").split(".")[-1], 1.0)
    transposed = kind == "gpt_oss" and len(shape) == 3
    return rng.normal(0, gain / math.sqrt(shape[-2 if transposed else -1]), shape)
