"""Tiny GGUF files of any family, with random weights."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ntransformer.formats.architectures.gemma import Gemma, Proportional
from ntransformer.formats.architectures.inkling import Inkling, Loop
from ntransformer.formats.architectures.latent import Latent
from ntransformer.formats.architectures.layouts import LAYOUTS
from ntransformer.formats.architectures.shape import (
    DeltaNet,
    DraftHead,
    Llama3Scaling,
    Mixture,
    Shape,
    layer_of,
)
from ntransformer.formats.architectures.streams import Indexer, Streams, even_ngrams
from ntransformer.formats.quant import Q8_0
from ntransformer.formats.synth.random_model import random_model, write_random
from ntransformer.formats.synth.vocabulary import CHATML

WITH_EXPERTS = (
    *("qwen3moe", "qwen35moe", "qwen3next", "qwen4exp"),
    *("granitemoe", "glm4moe", "deepseek2", "gpt-oss", "inkling2", "inkling2_loop"),
)
WITH_HEADS = ("qwen35", "qwen35moe", "qwen3next", "qwen4exp", "glm4moe", "deepseek2")

_GRANITE = {
    "attention.scale": 0.1,
    "embedding_scale": 1.5,
    "residual_scale": 0.7,
    "logit_scale": 1.25,
}
_QWEN35 = {"rope.dimension_sections": np.array([6, 5, 5, 0], np.int32)}
_INKLING = {"expert_weights_scale": 2.0, "final_logit_softcapping": 20.0}
_SETTINGS = {
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35,
    "qwen4exp": _QWEN35,
    "glm4moe": {"expert_shared_count": 1, "expert_weights_norm": True, "expert_weights_scale": 1.5},
    "deepseek2": {
        "expert_shared_count": 1,
        "expert_gating_func": 2,
        "expert_group_count": 2,
        "expert_group_used_count": 1,
    },
    "gemma4": {"attention.sliding_window": 12, "final_logit_softcapping": 20.0},
    **dict.fromkeys(("inkling2", "inkling2_loop"), _INKLING),
    "muse-glimmer": {
        "attention.sliding_window": 12,
        "logit_scale": 0.9,
        "final_logit_softcapping": 20.0,
    },
    "gpt-oss": {
        "attention.sliding_window": 12,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 4.0,
        "rope.scaling.original_context_length": 64,
    },
}


def write_tiny(
    path,
    *,
    family="llama",
    type=Q8_0,
    layers=2,
    width=256,
    ffn=512,
    heads=4,
    kv_heads=2,
    head_size=None,
    experts=None,
    used=2,
    expert_ffn=256,
    shared_ffn=None,
    vocabulary=300,
    context=256,
    tied=False,
    rope_factors=False,
    head=False,
    merged=False,
    index_budget=12,
    calm=False,
    seed=0,
    alignment=32,
    dialect=CHATML,
    metadata=None,
):
    """Writes the model, replacing any file at `path`, and returns the path.

    `type` is a QuantType or a function from a matrix's name to one; vectors are always F32.
    `metadata` sets keys, or with None removes them. Token n is byte n below 256; merges follow, and
    <|endoftext|>, <|im_start|> and <|im_end|> (the end token) are last. No BOS is added. Logits
    have a spread of about 2, and control tokens are never the likeliest.

    `family` is an architecture. Those `WITH_EXPERTS` get 8 unless `experts` says otherwise, and
    "llama" with `experts` is Mixtral. glm4moe has a dense first layer, and it and qwen35moe a
    shared expert. The even layers of gpt-oss have a window of 12; those of qwen35 are recurrent,
    with llama.cpp 1.0's joined matrices if `merged`.

    Those `WITH_HEADS` get a draft head with `head=True`; glm4moe's has tables of its own. With
    "side" the file is that head's `mtp-` side file, and with "absent" a model that declares the
    head but leaves it out. A tensor's weights are the same whatever `head` is.

    Inkling norms every branch, so a random one magnifies a rounding error some 80 times as much as
    a Llama does. A `calm` one has softer attention, experts and gates, and magnifies it as little.
    """
    assert head is False or (family in WITH_HEADS and head in (True, "side", "absent"))
    if experts is None and family in WITH_EXPERTS:
        experts = 8
    if shared_ffn is None:
        shared_ffn = (
            expert_ffn
            if family in ("glm4moe", "deepseek2", "qwen35moe", "qwen3next", "qwen4exp")
            else 0
        )
    mixture = Mixture(
        experts, used, expert_ffn, shared_ffn, dense_layers=int(family in ("glm4moe", "deepseek2"))
    )
    head_size = head_size or width // heads
    recurrent = family in ("qwen35", "qwen35moe", "qwen3next", "qwen4exp")
    delta_net = DeltaNet(2, 4, 64, attention_every=2, merged=merged, grouped=family == "qwen3next")
    shape = Shape(
        layers=layers,
        width=width,
        ffn=ffn,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary=vocabulary,
        context=context,
        tied=tied,
        # A short original context makes the factors matter within a few tokens.
        rope_scaling=Llama3Scaling(original_context=64) if rope_factors else None,
        rope_dims=head_size // 2 if recurrent or family == "glm4moe" else None,
        layout=LAYOUTS[family],
        experts=mixture if experts else None,
        delta_net=delta_net if recurrent else None,
        draft_head=DraftHead(own_tables=family == "glm4moe") if head else None,
        settings=_SETTINGS.get(family, {}),
    )
    if family == "qwen4exp":
        ngrams = replace(even_ngrams(4, 50, head_size=32, end_token=ord(" ")), layer=0)
        indexer = Indexer(heads=4, head_size=max(32, head_size // 2), budget=index_budget, block=4)
        shape = replace(shape, streams=Streams(4, 32), indexer=indexer, ngrams=ngrams)
    if family == "deepseek2":
        latent = Latent(query_rank=32, rank=64, still=32, turning=32, value_size=32)
        shape = replace(shape, kv_heads=1, head_size=96, rope_dims=32, latent=latent)
    if family == "gemma4":
        sliding = tuple(layer % 2 == 0 for layer in range(layers))
        small = {} if experts else {"borrowers": max(0, layers - 2), "own_input": 32}
        gemma = Gemma(sliding, kv_heads, head_size, values_are_keys=bool(experts), **small)
        shape = replace(shape, kv_heads=1, head_size=2 * head_size, gemma=gemma)
        shape = replace(shape, rope_scaling=Proportional(0.25))
    if family.startswith("inkling2"):
        sliding = tuple(layer % 2 == 0 for layer in range(layers))
        loop = Loop(1, max(2, layers - 1), 3, 32) if family.endswith("loop") else None
        inkling = Inkling(sliding, 12, 20, 1, loop, padding=4, head_limit=9.0, period=16)
        shape = replace(shape, vocabulary=vocabulary + 4, inkling=inkling)
        if calm:
            inkling = replace(inkling, head_limit=4.0, bias_limit=1.0)
            settings = _INKLING | {"expert_weights_scale": 0.05}
            shape = replace(shape, inkling=inkling, settings=settings)
    extra = {"general.name": "Tiny (random weights)", "general.alignment": alignment}
    type_of = type if callable(type) else lambda name: type
    model = random_model(shape, dialect, type_of, extra | (metadata or {}))
    if head == "side":
        model = model.only(lambda name: layer_of(name) in (None, layers))
    if head == "absent":
        model = model.only(lambda name: layer_of(name) != layers)
    write_random(model, Path(path), seed=seed, overwrite=True)
    if calm:
        _soften_gates(path, model.tensors.values())
    return Path(path)


def _soften_gates(path, tensors):
    data = np.memmap(path, np.uint8, "r+")
    for tensor in tensors:
        if tensor.name.removesuffix(".weight").endswith(("_query", "ctrl_gain", "ctrl_forget")):
            data[tensor.offset :][: tensor.nbytes].view(np.float32)[:] *= 0.2
    data.flush()
