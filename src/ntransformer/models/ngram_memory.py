"""Rows of a large table, found by the last few tokens, and gated into each residual stream."""

from ntransformer.errors import ModelError
from ntransformer.formats.quant import F8_E4M3, F16
from ntransformer.models.delta_net import MAX_TAPS
from ntransformer.models.scope import Scope
from ntransformer.models.streams import norm_each
from ntransformer.program.batch import LOOKBACK
from ntransformer.program.ngrams import NgramTable
from ntransformer.program.tracer import Node

MAX_HEADS = 64


def recalled(block: Scope, streams: Node) -> Node:
    """What is to be added to the streams."""
    settings, tracer, table = block.settings, block.tracer, _table(block)
    rows = tracer.embed(table)
    if multiplier := tracer.multiplier(table, 1):
        rows = tracer.scale(rows, 1.0, multiplier)
    keys = norm_each(block, block.project(rows, ple_key=streams.width), "ple_norm_key")
    queries = norm_each(block, streams, "ple_norm_query")
    gated = tracer.gate_by_key(block.project(rows, ple_value=block.spec.width), keys, queries)
    taps = settings.count("ple.conv_kernel")
    settings.require(1 < taps <= MAX_TAPS, f"a convolution of {taps} taps, not 2 to {MAX_TAPS}")
    # Unlike DeltaNet's, files keep this weight in their own float type.
    weight = tracer.tensor(f"{block.prefix}ple_conv1d.weight", streams.width, taps)
    settings.require(weight.type.is_float, f"a convolution of type {weight.type.name}")
    normed = norm_each(block, gated, "ple_norm_conv")
    return gated + tracer.convolve(normed, weight, dilation=len(table.multipliers))


def _table(block: Scope) -> NgramTable:
    settings = block.settings
    size = settings.count("ple.ngram_size")
    heads = (size - 1) * settings.count("ple.heads_per_ngram")
    settings.require(1 < size <= LOOKBACK + 1, f"n-grams of {size} tokens")
    settings.require(heads <= MAX_HEADS, f"{heads} n-gram heads (the limit is {MAX_HEADS})")
    width = settings.count("embedding_length_per_layer_input")
    stored = block.tracer.tensor("per_layer_token_embd.weight", None, width)
    offsets, sizes = (settings.counts(f"ple.head_{n}", heads) for n in ("offsets", "vocab_sizes"))
    if not all(0 < size <= stored.rows - at for at, size in zip(offsets, sizes, strict=True)):
        raise ModelError(
            f"The n-gram heads do not lie within the {stored.rows:,} rows of {stored.name}. "
            "Download or convert the model again."
        )
    return NgramTable(
        stored.name,
        F16 if stored.type == F8_E4M3 else stored.type,
        (1, heads * width),
        stored.offset,
        stored.shard,
        stored=stored,
        multipliers=settings.counts("ple.layer_multipliers", size),
        offsets=offsets,
        sizes=sizes,
        end_token=settings.count("ple.eos_token_id", 0) % (1 << 32),
    )
