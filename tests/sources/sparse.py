"""GGUF files of real sizes, which take only their headers' room on the disk."""

import os
from dataclasses import replace
from functools import cache

import numpy as np

from ntransformer.formats.architectures.mixes import MIXES, matrix_types
from ntransformer.formats.gguf import writer
from ntransformer.formats.gguf.header import align
from ntransformer.formats.quant import F32
from ntransformer.formats.synth.shapes import describe
from tests.formats import raw

LLAMA3_MERGES = 280_147


@cache
def _described(shape):
    """With a header as large as Llama 3's, which has longer tokens and more merges."""
    model = describe(shape, "q8_0")
    merges = model.metadata["tokenizer.ggml.merges"]
    padded = {
        "tokenizer.ggml.merges": (merges * 3)[:LLAMA3_MERGES],
        "general.description": "." * 1_500_000,
    }
    return model, [_key(*each) for each in {**model.metadata, **padded}.items()]


def _key(name, value):
    if isinstance(value, str):
        return raw.key(name, value)
    if isinstance(value, list):
        return raw.key(name, raw.array(raw.STRING, len(value), b"".join(map(raw.string, value))))
    if isinstance(value, np.ndarray):
        return raw.key(name, raw.array(5, len(value), value.astype("<i4").tobytes()))
    code, type = {bool: (7, "?"), int: (4, "<u4"), float: (6, "<f4")}[value.__class__]
    return raw.key(name, code.to_bytes(4, "little") + np.array(value, type).tobytes())


def write_sparse(folder, stem, shape, quant, shards=1):
    """Returns the paths by their names in a repository."""
    model, keys = _described(shape)
    types = matrix_types(MIXES[quant.lower()], model.shape)
    tensors = [
        tensor if tensor.type == F32 else replace(tensor, type=types[name])
        for name, tensor in model.tensors.items()
    ]
    files, each = {}, -(-len(tensors) // shards)
    for number in range(shards):
        name = stem + f"-{number + 1:05}-of-{shards:05}" * (shards > 1) + ".gguf"
        own = list(writer.lay_out({}, tensors[number * each : (number + 1) * each]).values())
        table = [
            raw.tensor(t.name, t.shape[::-1], t.type.code, t.offset - own[0].offset) for t in own
        ]
        place = [raw.key("split.count", shards), raw.key("split.no", number)] * (shards > 1)
        header = raw.build([*place, *keys * (number == 0)], table, data=b"")
        files[name] = path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(header)
        os.truncate(path, align(len(header) + own[-1].offset + own[-1].nbytes - own[0].offset, 32))
    return files
