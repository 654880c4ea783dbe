"""GLM-4.5 to 4.7 and GLM-4.5-Air: dense layers first, then experts beside a shared one."""

from ntransformer.models.blocks import Net
from ntransformer.program.tracer import Node


def glm4moe(net: Net) -> Node:
    net.ignore_prediction_layers()
    x = net.embed()
    rope = net.rope()
    for block in net.blocks():
        normed = block.has("attn_q_norm")  # Air has none.
        x = x + block.attention(block.norm(x, "attn_norm"), rope, halves=True, normed=normed)
        x = x + block.ffn(block.norm(x, "post_attention_norm"), sigmoid=True, normalized=False)
    return net.head(net.norm(x, "output_norm"))
