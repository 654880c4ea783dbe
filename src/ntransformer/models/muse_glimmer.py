"""Muse Glimmer: windows with RoPE between full layers with none, and a norm after each branch."""

from dataclasses import replace

from ntransformer.models.blocks import Net
from ntransformer.program.tracer import Node

FULL_EVERY, BRANCH_EPSILON = 4, 1e-8


def muse_glimmer(net: Net) -> Node:
    settings = net.settings
    x = net.tracer.plain_norm(net.embed(), net.spec.norm_epsilon)
    rope = net.rope()
    rope = replace(rope, base=settings.number("rope.freq_base_swa", rope.base))
    for block in net.blocks():
        turning = rope if block.slides(FULL_EVERY) else None
        normed = block.norm(x, "attn_norm")
        mixed = block.attention(normed, turning, normed=True, full_every=FULL_EVERY)
        x = x + block.norm(mixed, "post_attention_norm", BRANCH_EPSILON)
        x = x + block.norm(block.ffn(block.norm(x, "ffn_norm")), "post_ffw_norm", BRANCH_EPSILON)
    return net.capped(net.head(net.norm(x, "output_norm")) * settings.number("logit_scale"))
