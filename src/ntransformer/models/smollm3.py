"""SmolLM3: Llama, with no RoPE in every fourth layer. No key says so."""

from ntransformer.models.blocks import Net
from ntransformer.program.tracer import Node

STILL_EVERY = 4


def smollm3(net: Net) -> Node:
    x = net.embed()
    rope = net.rope()
    for block in net.blocks():
        turning = rope if (block.layer + 1) % STILL_EVERY else None
        x = x + block.attention(block.norm(x, "attn_norm"), turning)
        x = x + block.ffn(block.norm(x, "ffn_norm"))
    return net.head(net.norm(x, "output_norm"))
