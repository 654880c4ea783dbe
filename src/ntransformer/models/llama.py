"""Llama 1 to 3.3, and the models that share their architecture: Mistral, Mixtral, SmolLM2."""

from ntransformer.models.blocks import Net
from ntransformer.program.tracer import Node


def llama(net: Net) -> Node:
    x = net.embed()
    rope = net.rope()
    for block in net.blocks():
        x = x + block.attention(block.norm(x, "attn_norm"), rope)
        x = x + block.ffn(block.norm(x, "ffn_norm"))
    return net.head(net.norm(x, "output_norm"))
