"""gpt-oss: attention sinks, a sliding window in every other layer, and clamped experts."""

from ntransformer.models.blocks import Net
from ntransformer.program.ops import Activation
from ntransformer.program.tracer import Node


def gpt_oss(net: Net) -> Node:
    x = net.embed()
    # The model was trained with YaRN's ramp unrounded, which its GGUF files do not record.
    rope = net.rope(whole_pairs=False)
    for block in net.blocks():
        normed = block.norm(x, "attn_norm")
        x = x + block.attention(normed, rope, halves=True, sinks=True, full_every=2)
        x = x + block.ffn(block.norm(x, "post_attention_norm"), activation=Activation.CLAMPED)
    return net.head(net.norm(x, "output_norm"))
