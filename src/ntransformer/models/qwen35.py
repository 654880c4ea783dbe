"""Qwen3.5 and Qwen3-Next: Gated DeltaNet, with gated attention in every few layers.

Its RoPE has three axes for images. For text all three hold the position, which is plain RoPE.
"""

from functools import partial

from ntransformer.models.blocks import Block, Net
from ntransformer.program.ops import Rope
from ntransformer.program.tracer import Node


def qwen35(net: Net) -> Node:
    net.ignore_prediction_layers()
    interval = net.settings.count("full_attention_interval", 4)
    x = net.embed()
    rope = net.rope()
    for block in net.blocks():
        recurrent = net.settings.holds_for(block.layer, "attention.recurrent_layers", interval)
        x = _layer(block, x, None if recurrent else rope)
    return net.head(net.norm(x, "output_norm"))


def qwen35_draft_head(net: Net) -> Node:
    return net.draft_head(partial(_layer, rope=net.rope()))


def _layer(block: Block, x: Node, rope: Rope | None) -> Node:
    normed = block.norm(x, "attn_norm")
    if rope is None:
        x = x + block.delta_net(normed)
    else:
        x = x + block.attention(normed, rope, halves=True, normed=True, gated=True)
    return x + block.ffn(block.norm(x, "post_attention_norm"))
