"""Qwen2 and Qwen2.5, with QwQ and the DeepSeek-R1 distillations made from them."""

from ntransformer.models.blocks import Net
from ntransformer.program.tracer import Node


def qwen2(net: Net) -> Node:
    x = net.embed()
    rope = net.rope()
    for block in net.blocks():
        x = x + block.attention(block.norm(x, "attn_norm"), rope, halves=True)
        x = x + block.ffn(block.norm(x, "ffn_norm"))
    return net.head(net.norm(x, "output_norm"))
