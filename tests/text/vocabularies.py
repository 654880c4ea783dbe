"""Small vocabularies for tests, and Llama 3's, rebuilt from Meta's own file."""

import base64

import numpy as np

from ntransformer.text.bpe import ALPHABET

G = "tokenizer.ggml."
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def spell(data):
    return data.decode("latin-1").translate(ALPHABET)


def byte_pairs(
    control=("<s>", "<|im_start|>", "<|im_end|>"),
    user_defined=("<think>", "</think>"),
    merges=(),
    without=b"",
    **keys,
):
    """A token for each byte, then the merges' results. The first and last control are BOS, EOS."""
    tokens = [ALPHABET[byte] for byte in range(256) if byte not in without]
    tokens += [merge.replace(" ", "") for merge in merges]
    tokens = [token for token in tokens if token not in control]
    kinds = [NORMAL] * len(tokens) + [CONTROL] * len(control) + [USER_DEFINED] * len(user_defined)
    metadata = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*tokens, *control, *user_defined],
        "token_type": np.array(kinds, np.int32),
        "merges": list(merges),
        "bos_token_id": len(tokens),
        "eos_token_id": len(tokens) + len(control) - 1,
    }
    return _prefixed(metadata | keys)


def sentence_pieces(pieces=("▁", "a", "b", "▁a", "ab", "▁ab"), byte_tokens=True, **keys):
    """Earlier pieces score better."""
    spelled = [f"<0x{byte:02X}>" for byte in range(256 * byte_tokens)]
    tokens = ["<unk>", "<s>", "</s>", *spelled, *pieces]
    kinds = [UNKNOWN, CONTROL, CONTROL] + [BYTE] * len(spelled) + [NORMAL] * len(pieces)
    metadata = {
        "model": "llama",
        "tokens": tokens,
        "token_type": np.array(kinds, np.int32),
        "scores": -np.arange(len(tokens), dtype=np.float32),
    }
    return _prefixed(metadata | keys)


def llama3(tokenizer_model):
    """As in a converted GGUF, every split of a token into two others is a merge."""
    words = [base64.b64decode(line.split()[0]) for line in tokenizer_model.splitlines()]
    tokens = [spell(word) for word in words]
    ranks = {token: rank for rank, token in enumerate(tokens)}
    merges = []
    for token in tokens:
        cuts = ((ranks.get(token[:i]), ranks.get(token[i:])) for i in range(1, len(token)))
        pairs = sorted(cut for cut in cuts if None not in cut)
        merges += (f"{tokens[left]} {tokens[right]}" for left, right in pairs)
    control = [f"<|reserved_special_token_{i}|>" for i in range(256)]
    control[:2] = "<|begin_of_text|>", "<|end_of_text|>"
    control[6:10] = "<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>", "<|eot_id|>"
    metadata = {
        "model": "gpt2",
        "pre": "llama-bpe",
        "tokens": tokens + control,
        "token_type": np.array([NORMAL] * len(tokens) + [CONTROL] * len(control), np.int32),
        "merges": merges,
        "bos_token_id": 128000,
        "eos_token_id": 128001,
    }
    return _prefixed(metadata)


def _prefixed(metadata):
    """A value of None leaves the key out."""
    return {G + key: value for key, value in metadata.items() if value is not None}
