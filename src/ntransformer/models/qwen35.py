"""Qwen3.5, dense or with experts: Gated DeltaNet, with gated attention in every few layers.

Its RoPE has three axes for images. For text all three hold the position, which is plain RoPE.
"""

from ntransformer.models.blocks import Net
from ntransformer.program.tracer import Node


def qwen35(net: Net) -> Node:
    net.ignore_prediction_layers()
    interval = net.settings.count("full_attention_interval", 4)
    x = net.embed()
    rope = net.rope()
    for block in net.blocks():
        normed = block.norm(x, "attn_norm")
        if net.settings.holds_for(block.layer, "attention.recurrent_layers", interval):
            x = x + block.delta_net(normed)
        else:
            x = x + block.attention(normed, rope, halves=True, normed=True, gated=True)
        x = x + block.ffn(block.norm(x, "post_attention_norm"))
    return net.head(net.norm(x, "output_norm"))
