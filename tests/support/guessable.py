"""A tiny hybrid, built so that its draft head guesses well but not always.

The residual stream has a code of the token, two memories, and a constant. In each memory DeltaNet
keeps a fading sum of the codes. The next token is a random function of the short memory, and shuns
the tokens in the long one, so that the text does not loop. The draft head takes the sums from the
hidden state, fades them and adds the new token. It misses the older taps of the convolution, the
attention and the FFNs, which all stay random.
"""

import numpy as np

from ntransformer.formats.gguf.model_file import open_model
from ntransformer.formats.quant import F32
from tests.support.tiny import write_tiny

ALPHABET = bytes(byte for byte in range(33, 127) if not chr(byte).islower())
"""What the model writes. None of these merge, so its text gives the same tokens again."""

WIDTH, VOCABULARY, EPSILON = 256, 300, 1e-5
CODE, SHORT, LONG, CONSTANT = (slice(at, at + 64) for at in range(0, WIDTH, 64))
MEMORY = slice(SHORT.start, LONG.stop)
HEADS, SIZE, KEYS = 4, 64, 256
"""Of `write_tiny`'s DeltaNet. KEYS counts the queries and keys that come before the values."""

FADING = np.array([0.3, 0.7, 0.97, 0.98])
RATE = 0.01
LOUDNESS = 0.25
"""Of the memories. Being faint, they hardly change what the final norm divides by."""
SMALL = 0.02
"""Values this small pass linearly through SiLU, and through a norm that its epsilon rules."""


def write_guessable(path, *, family="qwen35", noise=0.05, context=4096, seed=0, **options):
    """`noise` scales what the head cannot know. `options` are `write_tiny`'s, less the sizes."""
    sizes = {"ffn": 64, "expert_ffn": 32, "heads": 2, "kv_heads": 1, "head_size": 32}
    options = {"head": True, "context": context, "seed": seed} | sizes | options
    file = open_model(write_tiny(path, family=family, type=F32, **options))
    built = _weights(np.random.default_rng(seed), noise)
    data = np.memmap(path, np.uint8, "r+")
    for name, tensor in file.tensors.items():
        values = data[tensor.offset :][: tensor.nbytes].view(np.float32).reshape(tensor.shape)
        if (short := name.removesuffix(".weight")) in built:
            values[:] = built[short]
        elif "attn_output" in name or "ffn_down" in name:
            values *= noise * LOUDNESS
    data.flush()
    return file.paths[0]


def _weights(rng, noise):
    table = np.zeros((VOCABULARY, WIDTH))
    table[:, CODE], table[:, CONSTANT] = rng.choice([-1, 1], (VOCABULARY, 64)), 1
    one = np.zeros(WIDTH)
    one[CONSTANT] = 1 / 64

    # Constant queries and keys make the delta rule a running mean of the values.
    copies = np.tile(np.eye(WIDTH)[CODE], (HEADS, 1))
    qkv = np.vstack([np.tile(one, (KEYS, 1)), SMALL * copies])
    taps = np.ones((len(qkv), 4))
    taps[KEYS:, :3] = rng.choice([-1, 1], (HEADS * SIZE, 3)) * [noise, noise, 0.7]

    # A memory has the first half of one head and the second half of the next.
    read = np.r_[0:32, 96:160, 224:256]
    fading = FADING.repeat(32)
    gain = LOUDNESS * np.sqrt((1 - fading**2) / (1 + 0.7**2))
    passed = SMALL / 2 * RATE / np.sqrt(SIZE * EPSILON) / (1 + np.exp(-1))
    out = np.zeros((WIDTH, HEADS * SIZE))
    out[np.arange(WIDTH)[MEMORY], read] = gain / passed

    from_token, from_hidden = np.eye(WIDTH), np.zeros((WIDTH, WIDTH))
    from_token[MEMORY] = gain[:, None] * copies[read]
    from_hidden[MEMORY] = taps[KEYS + read, 2:3] * from_token[MEMORY]
    from_hidden[MEMORY, MEMORY] = np.diag(fading)

    output = np.zeros((VOCABULARY, WIDTH))
    output[:, SHORT] = rng.normal(0, 0.5, (VOCABULARY, 64)) / LOUDNESS
    output[:, LONG] = -0.5 * table[:, CODE] / LOUDNESS
    output[np.setdiff1d(range(VOCABULARY), list(ALPHABET))] -= 50 * one
    bare, remembering = np.sqrt(0.5), np.sqrt(0.5 + 0.5 * LOUDNESS**2)
    return {
        "token_embd": table,
        "blk.0.attn_norm": bare,
        "blk.0.attn_qkv": qkv,
        "blk.0.attn_gate": one,
        "blk.0.ssm_beta": np.log(RATE / (1 - RATE)) * one,
        "blk.0.ssm_alpha": 0,
        "blk.0.ssm_conv1d": taps,
        "blk.0.ssm_a": np.log2(FADING / (1 - RATE)),
        "blk.0.ssm_dt.bias": 0,
        "blk.0.ssm_norm": 1,
        "blk.0.ssm_out": out,
        "output_norm": remembering,
        "output": output,
        "blk.2.nextn.enorm": bare,
        "blk.2.nextn.hnorm": remembering,
        "blk.2.nextn.eh_proj": np.hstack([from_token, from_hidden]),
        "blk.2.nextn.shared_head_norm": remembering,
    }
