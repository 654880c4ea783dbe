"""Gemma 4: windows between wider global heads, a norm on each side of a branch, and GELU.

Larger models have experts beside the FFN. The small ones have an embedding for each layer, and
their last layers read the KV of earlier ones.
"""

import math

from ntransformer.errors import ModelError
from ntransformer.models.blocks import Block, Net
from ntransformer.models.experts import routed_experts
from ntransformer.program.ops import Activation, Attention, Norm, Rope
from ntransformer.program.states import KvState
from ntransformer.program.tracer import Node

FULL_EVERY = 6


def gemma4(net: Net) -> Node:
    settings = net.settings
    x = net.embed() * net.spec.width**0.5
    own_inputs = _own_inputs(net, x)
    first_borrower = net.spec.layers - settings.count("attention.shared_kv_layers", 0)
    rope, lenders = net.rope(), dict[bool, Attention]()
    for block in net.blocks():
        slides = block.slides(FULL_EVERY)
        if block.layer >= first_borrower and slides not in lenders:
            raise ModelError(f"Layer {block.layer} has no earlier layer whose KV it could read.")
        lender = lenders[slides] if block.layer >= first_borrower else None
        mixed, lenders[slides] = _attention(block, x, None if slides else rope, lender)
        x = x + block.norm(mixed, "post_attention_norm")
        x = x + block.norm(_ffn(block, x), "post_ffw_norm")
        if own_inputs:
            x = x + _from_own_input(block, x, own_inputs)
        if block.has("layer_output_scale"):
            x = net.tracer.scale(x, 1.0, block.vector("layer_output_scale.weight", 1))
    return net.capped(net.head(net.norm(x, "output_norm")))


def _attention(
    block: Block, x: Node, rope: Rope | None, lender: Attention | None
) -> tuple[Node, Attention]:
    """With no `rope`, the layer is one with a window."""
    settings, tracer, heads = block.settings, block.tracer, block.spec.heads
    size = block.spec.head_size if rope else settings.count("attention.key_length_swa")
    kv_heads = settings.of_layer("attention.head_count_kv", block.layer, heads)
    kv = lender.kv if lender else KvState(max(1, kv_heads), size, block.window(FULL_EVERY))
    block.check_heads(kv)
    base = settings.number("rope.freq_base_swa", 10_000.0)
    rope = rope or Rope(settings.count("rope.dimension_count_swa", size), base)
    settings.require(rope.dims % 2 == 0 and rope.dims <= size, f"RoPE over {rope.dims} values")

    rows, key_norm = {"attn_q": heads * size}, None
    if lender:
        tracer.ignore(f"{block.prefix}attn_k")
        tracer.ignore(f"{block.prefix}attn_v")
    else:
        key_norm = block.rms("attn_k_norm", size)
        rows["attn_k"] = kv.heads * size
        rows |= {"attn_v": kv.heads * size} if block.has("attn_v") else {}
        rows = {"attn_qkv": (heads + 2 * kv.heads) * size} if block.has("attn_qkv") else rows
    projected = block.project(block.norm(x, "attn_norm"), **rows)
    norms = block.rms("attn_q_norm", size), key_norm
    qkv = tracer.qk_norm(projected, heads, kv, rope.dims, norms, False, block.spec.norm_epsilon)
    mixed = tracer.attend(qkv, heads, kv, rope, 1.0, None, state=lender.state if lender else None)
    op = tracer.writer(mixed)
    assert isinstance(op, Attention)
    return block.end("attention", block.project(mixed, attn_output=x.width)), op


def _ffn(block: Block, x: Node) -> Node:
    if not block.has("ffn_gate_inp"):
        return block.end("ffn", block.gated_ffn(block.norm(x, "ffn_norm"), Activation.GELU))
    gains = Norm(block.vector("ffn_gate_inp.scale", x.width), block.spec.norm_epsilon)
    count = block.settings.count("expert_count")
    logits = block.project(block.tracer.norm(x, gains), ffn_gate_inp=count) * x.width**-0.5
    run_experts = routed_experts(block, block.norm(x, "pre_ffw_norm_2"), logits, False, True)
    dense = block.gated_ffn(block.norm(x, "ffn_norm"), Activation.GELU)
    dense = block.norm(dense, "post_ffw_norm_1")
    sparse = block.norm(run_experts(Activation.GELU, None, None), "post_ffw_norm_2")
    return block.end("experts", dense + sparse)


def _own_inputs(net: Net, x: Node) -> Node | None:
    """Of all layers, side by side."""
    if not (size := net.settings.count("embedding_length_per_layer_input", 0)):
        return None
    width = size * net.spec.layers
    table = net.matrix("per_layer_token_embd", net.table().rows, width)
    rows = net.tracer.embed(table) * math.sqrt(size)
    projected = net.project(x, per_layer_model_proj=width) * x.width**-0.5
    normed = net.tracer.norm(projected, net.rms("per_layer_proj_norm", size), net.spec.layers)
    return (rows + normed) * math.sqrt(0.5)


def _from_own_input(block: Block, x: Node, inputs: Node) -> Node:
    tracer, size = block.tracer, inputs.width // block.spec.layers
    own = tracer.slice(inputs, block.layer * size, size)
    both = tracer.concatenate(block.project(x, inp_gate=size), own)
    return block.norm(
        block.project(tracer.activate(both, Activation.GELU), proj=x.width), "post_norm"
    )
