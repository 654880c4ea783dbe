"""Qwen3, dense or with experts."""

from ntransformer.models.blocks import Net
from ntransformer.program.tracer import Node


def qwen3(net: Net) -> Node:
    x = net.embed()
    rope = net.rope()
    for block in net.blocks():
        x = x + block.attention(block.norm(x, "attn_norm"), rope, halves=True, normed=True)
        x = x + block.ffn(block.norm(x, "ffn_norm"))
    return net.head(net.norm(x, "output_norm"))
