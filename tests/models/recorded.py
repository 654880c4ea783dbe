"""The files that llama.cpp 1.0's converter made of the seeded checkpoints, and its logits for them.

scripts/make_head_logits.py records each file with its weights blanked, and its digest. Our own
converter's tensors fill the blanks, so a matching digest shows both that the file is llama.cpp's to
the byte and that the two converters agree.
"""

import hashlib

import numpy as np

from ntransformer.formats.gguf.model_file import open_model
from tests.models.checkpoints import DATA
from tests.models.forward import tensor_bytes

RECORDED = DATA / "llama_cpp_heads.npz"
FAMILIES = ("qwen35", "qwen35moe", "qwen3next", "qwen4exp", "glm4moe", "deepseek2")
FORMS = {"whole": [], "side": ["--mtp"], "headless": ["--no-mtp"]}
"""With the converter's flags."""

STARTS = (1, 15, 16, 29)
"""The lengths of the prompts after which the head guesses. Some guesses cross into a new page."""
GUESSES = 3
GREEDY = 12
"""Tokens of the recorded continuation."""

_MERGED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    **{f"hc_{x}_down_inject": (f"hc_{x}_down", f"hc_{x}_inject") for x in ("attn", "ffn")},
}


def blanked(path):
    data = np.fromfile(path, np.uint8)
    for tensor in _blanks(path):
        data[tensor.offset :][: tensor.nbytes] = 0
    return data


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def restore(path, data, ours):
    data.tofile(path)
    for tensor in _blanks(path):
        kind = tensor.name.split(".")[-2]
        names = (tensor.name.replace(kind, part) for part in _MERGED.get(kind, [kind]))
        parts = [tensor_bytes(ours, name).ravel() for name in names]
        data[tensor.offset :][: tensor.nbytes] = np.concatenate(parts)
    data.tofile(path)
    return path


def _blanks(path):
    # The last bit of an exponential depends on the library.
    return [t for name, t in open_model(path).tensors.items() if not name.endswith("ssm_a")]
