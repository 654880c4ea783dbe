"""DeepSeek V2 and V3, GLM-4.7-Flash and Kimi K2: attention over one latent row for each token.

Each head's key matrix is applied to its query and its value matrix to its result, so all heads
read the same row, and it is their key and their value at once.
"""

import math
from dataclasses import replace
from functools import partial

from ntransformer.models.blocks import Block, Net
from ntransformer.program.ops import Rope
from ntransformer.program.states import KvState
from ntransformer.program.tracer import Node

_FLASH_VOCABULARY = 154_880
"""Early files of GLM-4.7-Flash do not say that its gating is the sigmoid."""


def deepseek2(net: Net) -> Node:
    net.ignore_prediction_layers()
    x, layer = net.embed(), _layer_of(net)
    for block in net.blocks():
        x = layer(block, x)
    return net.head(net.norm(x, "output_norm"))


def deepseek2_draft_head(net: Net) -> Node:
    return net.draft_head(_layer_of(net))


def _layer_of(net: Net) -> "partial[Node]":
    settings, rope, sharpness = net.settings, net.rope(), 1.0
    # These models sharpen the whole score for YaRN, and not only the part that turns.
    if rope.ramp and (slope := settings.number("rope.scaling.yarn_log_multiplier", 0.0)):
        sharpness = (1 + slope * math.log(max(1.0, 1 / rope.scale))) ** 2
        rope = replace(rope, magnitude=settings.number("rope.scaling.attn_factor", 1.0))
    sigmoid = net.table().rows == _FLASH_VOCABULARY
    return partial(_layer, rope=rope, sharpness=sharpness, sigmoid=sigmoid)


def _layer(block: Block, x: Node, *, rope: Rope, sharpness: float, sigmoid: bool) -> Node:
    x = x + _attention(block, block.norm(x, "attn_norm"), rope, sharpness)
    return x + block.ffn(block.norm(x, "ffn_norm"), sigmoid=sigmoid, normalized=False)


def _attention(block: Block, x: Node, rope: Rope, sharpness: float) -> Node:
    settings, tracer, heads = block.settings, block.tracer, block.spec.heads
    settings.require(
        block.has("attn_k_b") or not block.has("attn_kv_b"),
        "keys and values in one matrix (attn_kv_b), as in files from before April 2025",
    )
    settings.require(
        not settings.has("attention.temperature_scale"), "latent attention with a temperature"
    )
    rank = settings.count("attention.kv_lora_rank")
    to_key = block.matrix("attn_k_b", heads, rank, None)
    to_value, size = block.matrix("attn_v_b", heads, None, rank), to_key.columns + rope.dims
    kv = KvState(1, rope.dims + rank, latent=rank)
    block.check_heads(kv)

    if block.has("attn_q"):
        queries = block.project(x, attn_q=heads * size)
        row, first = block.project(x, attn_kv_a_mqa=kv.head_size), 0
    else:
        first = settings.count("attention.q_lora_rank")
        row = block.project(x, attn_q_a=first, attn_kv_a_mqa=kv.head_size)
        low = block.norm(tracer.slice(row, 0, first), "attn_q_a_norm")
        queries = block.project(low, attn_q_b=heads * size)
    latent = block.norm(tracer.slice(row, first, rank), "attn_kv_a_norm")
    key = tracer.concatenate(tracer.slice(row, first + rank, rope.dims), latent)
    both = tracer.concatenate(tracer.head_linear(queries, to_key), key)
    mixed = tracer.attend(both, heads, kv, rope, sharpness * size**-0.5, None)
    values = tracer.head_linear(mixed, to_value)
    return block.end("attention", block.project(values, attn_output=x.width))
