"""Granite 3, dense or with experts: Llama with four multipliers."""

from ntransformer.models.blocks import Net
from ntransformer.program.tracer import Node


def granite(net: Net) -> Node:
    settings = net.settings
    # Granite's files use this key as a switch for RoPE.
    settings.require(settings.flag("rope.scaling.finetuned", True), "attention without RoPE")
    scale = settings.number("attention.scale", net.spec.head_size**-0.5)
    residual = settings.number("residual_scale", 1.0)

    x = net.embed() * settings.number("embedding_scale", 1.0)
    rope = net.rope()
    for block in net.blocks():
        x = x + block.attention(block.norm(x, "attn_norm"), rope, scale=scale) * residual
        x = x + block.ffn(block.norm(x, "ffn_norm")) * residual
    return net.head(net.norm(x, "output_norm")) * (1 / settings.number("logit_scale"))
