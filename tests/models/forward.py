"""Llama in NumPy, straight from a GGUF: it judges a file without the engine."""

import numpy as np

from ntransformer.formats.gguf.model_file import open_model
from tests.support.reference import decode


def tensor_bytes(model, name):
    tensor = model.tensors[name]
    data = np.fromfile(model.paths[tensor.shard], np.uint8, tensor.nbytes, offset=tensor.offset)
    return data.reshape(*tensor.shape[:-1], tensor.row_bytes)


def tensor_values(model, name):
    return decode(model.tensors[name].type, tensor_bytes(model, name)).astype(np.float32)


def forward(path, tokens, positions):
    """The logits at `positions`, and the RMS of the residual stream there."""
    model = open_model(path)
    keys = {key.removeprefix("llama."): value for key, value in model.metadata.items()}
    size, layers = keys["attention.key_length"], keys["block_count"]

    def weight(name):
        return tensor_values(model, f"{name}.weight")

    def norm(x, name):
        mean_square = (x * x).mean(-1, keepdims=True) + keys["attention.layer_norm_rms_epsilon"]
        return x / np.sqrt(mean_square) * weight(name)

    speeds = keys["rope.freq_base"] ** (-np.arange(0, size, 2) / size)
    speeds /= keys.get("rope.scaling.factor", 1)
    if "rope_freqs.weight" in model.tensors:
        speeds /= weight("rope_freqs")
    rows = np.arange(max(positions) + 1)
    turns = np.exp(1j * np.outer(rows, speeds)).astype(np.complex64)[:, None]

    x = weight("token_embd")[np.asarray(tokens)[rows]]
    for layer in range(layers):
        block = f"blk.{layer}."
        normed = norm(x, block + "attn_norm")
        q, k, v = (
            (normed @ weight(f"{block}attn_{part}").T).reshape(len(x), -1, size) for part in "qkv"
        )
        q, k = ((part.view(np.complex64) * turns).view(np.float32) for part in (q, k))
        if layer == layers - 1:
            rows = np.asarray(positions)
        x = x[rows] + _attend(q[rows], k, v, rows) @ weight(block + "attn_output").T
        normed = norm(x, block + "ffn_norm")
        gate, up = (normed @ weight(block + part).T for part in ("ffn_gate", "ffn_up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weight(block + "ffn_down").T
    head = weight("output" if "output.weight" in model.tensors else "token_embd")
    return norm(x, "output_norm") @ head.T, np.sqrt((x * x).mean(-1))


def _attend(q, k, v, rows):
    mixed, group = np.empty_like(q), q.shape[1] // k.shape[1]
    for first in range(0, len(rows), 128):
        part = slice(first, first + 128)
        seen = rows[part].max() + 1
        future = np.arange(seen) > rows[part, None]
        for head in range(q.shape[1]):
            scores = q[part, head] * q.shape[2] ** -0.5 @ k[:seen, head // group].T
            scores[future] = -np.inf
            shares = np.exp(scores - scores.max(-1, keepdims=True))
            mixed[part, head] = shares @ v[:seen, head // group] / shares.sum(-1, keepdims=True)
    return mixed.reshape(len(rows), -1)
