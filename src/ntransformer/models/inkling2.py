"""Inkling 2: a bias by distance in place of RoPE, short convolutions, and attention over the depth.

With a loop, the middle layers run several times. Each pass starts from the same input, has KV of
its own, and gets messages from the pass before.
"""

from ntransformer.models.blocks import Block, Net
from ntransformer.models.delta_net import MAX_TAPS
from ntransformer.models.depth import MAX_BLOCKS, Depth, with_message
from ntransformer.models.experts import mixture
from ntransformer.models.spec import MAX_LAYERS
from ntransformer.program.ops import Activation, Rope
from ntransformer.program.states import KvState
from ntransformer.program.tracer import Node

MAX_RANK, MAX_HEADS, MAX_EXTENT = 32, 256, 8192
MESSAGES = ("q", "k", "v", "ffn")


def inkling2(net: Net) -> Node:
    settings, blocks = net.settings, list(net.blocks())
    caps = [settings.number(f"activation.situ_{key}") for key in ("beta", "linear_beta")]
    settings.require(caps == [4, 25], f"gates capped at {caps[0]:g} and {caps[1]:g}, not 4 and 25")
    core, passes = _loop(net)
    depth = Depth(net.norm(net.embed(), "token_embd_norm"))
    for block in blocks[: core.start]:
        depth = _layer(block, depth)
    start = depth
    for number in range(passes):
        depth, before = start, depth.since(start) if number else None
        for block in blocks[core]:
            depth = _layer(block, depth, before)
    for block in blocks[core.stop :]:
        depth = _layer(block, depth)
    x = depth.mix(net.vector("output_res_query.weight", net.spec.width))
    return net.capped(net.head(net.norm(x, "output_norm")))


def _loop(net: Net) -> tuple[slice, int]:
    settings, layers = net.settings, net.spec.layers
    size = settings.count("attn_res.block_size")
    settings.require(layers <= MAX_BLOCKS * size, f"more than {MAX_BLOCKS} blocks of layers")
    if not settings.has("loop.count"):
        return slice(0, 0), 0
    first, end, passes = (settings.count(f"loop.{key}") for key in ("start", "end", "count"))
    fits = first < end <= layers and first % size == end % size == 0
    fits &= layers + (passes - 1) * (end - first) <= MAX_LAYERS
    settings.require(fits, f"{passes} passes over layers {first} to {end - 1}, in blocks of {size}")
    if passes == 1:
        for layer in range(first, min(end, layers)):
            net.tracer.ignore(f"blk.{layer}.loop_")
    return (slice(first, end), passes) if fits else (slice(0, 0), 0)


def _layer(block: Block, depth: Depth, before: Depth | None = None) -> Depth:
    """`before` has what the last pass through the loop made."""
    width, slides = block.spec.width, block.slides(0)

    def informed(x: Node, name: str) -> Node:
        if before is None:
            return x
        queries = block.vector("loop_msg_query.weight", len(MESSAGES), width)
        message = before.mix(queries, MESSAGES.index(name))
        return with_message(block, x, message, f"loop_{name}_ctrl")

    mixes = [depth.stream] * 3
    if block.layer:
        name = f"{block.prefix}attn_res_query.weight"
        queries = block.tracer.vectors(name, 1 if slides else 3, width)
        mixes = [depth.mix(queries, row) for row in range(queries.rows)] * (3 if slides else 1)
    inputs = (
        block.norm(informed(x, name), "attn_norm" if slides else f"attn_{name}_inp_norm")
        for x, name in zip(mixes, "qkv", strict=True)
    )
    out = block.end("attention", _attention(block, *inputs))
    is_first = block.layer % block.settings.count("attn_res.block_size") == 0
    depth = depth.with_new_block(out) if is_first else depth.plus(out)

    x = informed(depth.mix(block.vector("ffn_res_query.weight", width)), "ffn")
    out = mixture(block, block.norm(x, "ffn_norm"), True, True, Activation.CAPPED)
    return depth.plus(block.end("experts", _convolved(block, out, "ffn_post_conv", width)))


def _attention(block: Block, x: Node, for_keys: Node, for_values: Node) -> Node:
    settings, tracer, slides = block.settings, block.tracer, block.slides(0)
    heads, kv_heads = (
        max(1, settings.of_layer(f"attention.head_count{kind}", block.layer))
        for kind in ("", "_kv")
    )
    size = block.spec.head_size
    size = settings.count("attention.key_length_swa", size) if slides else size
    kv, rank = KvState(kv_heads, size, block.window(0)), settings.count("attention.relative_length")
    extent = settings.count(f"attention.{'sliding_window' if slides else 'relative_extent'}")
    block.check_heads(kv, heads)
    settings.require(
        rank <= MAX_RANK and heads <= MAX_HEADS and extent <= MAX_EXTENT,
        f"a bias of rank {rank} for {heads} heads over {extent} positions",
    )
    growth = 0.0 if slides else settings.number("attention.log_scale_alpha", 0.0)
    temperature = growth, min(settings.count("attention.log_scale_floor"), 1 << 30)

    def side(x: Node, name: str) -> Node:
        rows = {name: kv.heads * size}
        rows |= {} if slides else {f"{name}_conv_proj": kv.heads * _taps(block)}
        projected = block.project(x, **rows)
        return _convolved(block, projected, f"{name}_conv", rows[name], 0 if slides else kv.heads)

    parts = block.project(x, attn_q=heads * size, attn_rel=heads * rank, attn_sink_proj=heads)
    qkv = tracer.clip_heads(
        (parts, side(for_keys, "attn_k"), side(for_values, "attn_v")),
        block.vector("attn_q_clip.weight", heads, size),
        settings.number("attention.qk_clip"),
        block.spec.norm_epsilon,
        temperature,
    )
    bias = tracer.distance_bias(
        parts,
        block.vector("attn_rel_clip.weight", heads, rank),
        block.vector("attn_rel_bias.weight", extent, rank),
        settings.number("attention.relative_clip"),
        temperature,
    )
    mixed = tracer.attend(qkv, heads, kv, Rope(size, 1.0, scale=0.0), size**-0.5, None, bias=bias)
    mixed = tracer.gate(mixed, block.project(x, attn_gate=mixed.width), size)
    return _convolved(block, block.project(mixed, attn_output=x.width), "attn_post_conv", x.width)


def _convolved(block: Block, x: Node, name: str, width: int, heads: int = 0) -> Node:
    """The gain keeps the size of the input, which is one more term beside the taps."""
    taps = _taps(block)
    gain = (taps * (2 if heads else 1) + 1) ** -0.5
    return block.tracer.convolve(x, block.vector(f"{name}.weight", width, taps), 1, gain, heads)


def _taps(block: Block) -> int:
    taps = block.settings.count("shortconv.l_cache")
    block.settings.require(
        1 < taps <= MAX_TAPS, f"a convolution of {taps} taps, not 2 to {MAX_TAPS}"
    )
    return taps
