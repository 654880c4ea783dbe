"""Qwen4: Qwen3.5's sublayers on several residual streams, with an indexer and an n-gram table."""

from functools import partial, reduce

from ntransformer.models.blocks import Block, Net
from ntransformer.models.ngram_memory import recalled
from ntransformer.models.streams import around, mixed, norm_each, stream_count
from ntransformer.program.ops import Rope
from ntransformer.program.tracer import Node


def qwen4exp(net: Net) -> Node:
    net.ignore_prediction_layers()
    settings, tracer = net.settings, net.tracer
    interval = settings.count("full_attention_interval", 4)
    with_table = settings.counts("ple.layers") if settings.has("ple.layers") else ()
    settings.require(len(with_table) <= 1, "n-gram tables in several layers")
    streams = reduce(tracer.concatenate, [net.embed()] * stream_count(net))
    rope = net.rope()
    for block in net.blocks():
        if block.layer in with_table:
            streams = streams + recalled(block, streams)
        recurrent = settings.holds_for(block.layer, "attention.recurrent_layers", interval)
        streams = _layer(block, streams, None if recurrent else rope)
    tracer.show_to_draft_head(streams)
    return net.head(mixed(net, tracer.gather(streams), "output_hc"))


def qwen4exp_draft_head(net: Net) -> Node:
    """As `Net.draft_head`, but each stream is joined with the token by itself."""
    block, tracer, width = Block(net, net.spec.layers), net.tracer, net.spec.width
    token = block.norm(net.embed(), "nextn.enorm")
    before, state = tracer.recall(stream_count(net) * width)
    before = norm_each(block, before, "nextn.hnorm")
    each = (tracer.slice(before, first, width) for first in range(0, before.width, width))
    joined = (block.project(tracer.concatenate(token, x), **{"nextn.eh_proj": width}) for x in each)
    streams = _layer(block, reduce(tracer.concatenate, joined), net.rope())
    tracer.remember(streams, state)
    return net.head(mixed(block, tracer.gather(streams), "nextn.hc_head"))


def _layer(block: Block, streams: Node, rope: Rope | None) -> Node:
    # The CPU may be handed a dense FFN's group, and the mailbox has room for only one stream.
    block.settings.require(block.has("ffn_gate_inp"), "residual streams around a dense FFN")
    attention = partial(block.attention, rope=rope, halves=True, normed=True, gated=True)
    mixer = attention if rope else partial(block.delta_net, sigmoid_gate=True)
    return around(block, around(block, streams, "hc_attn", mixer), "hc_ffn", block.ffn)
