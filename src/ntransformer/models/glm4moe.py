"""GLM-4.5 to 4.7 and GLM-4.5-Air: dense layers first, then experts beside a shared one."""

from functools import partial

from ntransformer.models.blocks import Block, Net
from ntransformer.program.ops import Rope
from ntransformer.program.tracer import Node


def glm4moe(net: Net) -> Node:
    net.ignore_prediction_layers()
    x = net.embed()
    rope = net.rope()
    for block in net.blocks():
        x = _layer(block, x, rope)
    return net.head(net.norm(x, "output_norm"))


def glm4moe_draft_head(net: Net) -> Node:
    return net.draft_head(partial(_layer, rope=net.rope()))


def _layer(block: Block, x: Node, rope: Rope) -> Node:
    normed = block.has("attn_q_norm")  # Air has none.
    x = x + block.attention(block.norm(x, "attn_norm"), rope, halves=True, normed=normed)
    return x + block.ffn(block.norm(x, "post_attention_norm"), sigmoid=True, normalized=False)
