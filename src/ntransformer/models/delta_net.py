"""Gated DeltaNet: a recurrent layer that stands in for attention, with a state of fixed size."""

from ntransformer.models.scope import Scope
from ntransformer.program.tracer import Node

HEAD_SIZES = (16, 32, 64, 128)
MAX_TAPS = 8


def gated_delta_net(block: Scope, x: Node, sigmoid_gate: bool) -> Node:
    settings, tracer = block.settings, block.tracer
    # GGUF borrows the names of Mamba's settings.
    key_heads, heads = settings.count("ssm.group_count"), settings.count("ssm.time_step_rank")
    size, taps = settings.count("ssm.state_size"), settings.count("ssm.conv_kernel")
    values = settings.count("ssm.inner_size", heads * size)
    settings.require(size in HEAD_SIZES, f"DeltaNet heads {size} wide, not one of {HEAD_SIZES}")
    settings.require(values == heads * size, "DeltaNet keys and values of different widths")
    settings.require(heads % key_heads == 0, f"{heads} DeltaNet heads over {key_heads} key heads")
    settings.require(1 < taps <= MAX_TAPS, f"a convolution of {taps} taps, not 2 to {MAX_TAPS}")

    settings.require(
        not block.has("ssm_in"), "DeltaNet's inputs in one interleaved matrix (ssm_in)"
    )
    # Qwen3.5's converters reorder the heads that share a key, and Qwen3-Next's do not.
    grouped = settings.architecture == "qwen3next"
    is_tiled = grouped or heads == key_heads or settings.flag("ssm.v_head_reordered", True)
    settings.require(is_tiled, "DeltaNet heads that its converter did not reorder")

    channels = 2 * key_heads * size + values
    # Newer dense files merge each pair into one matrix, whose products stand in the same order.
    rows = {"attn_qkv_gate": channels + values}
    if not block.has("attn_qkv_gate"):
        rows = {"attn_qkv": channels, "attn_gate": values}
    if grouped or block.has("ssm_beta_alpha"):
        rows |= {"ssm_ba" if grouped else "ssm_beta_alpha": 2 * heads}
    else:
        rows |= {"ssm_beta": heads, "ssm_alpha": heads}
    parts = block.project(x, **rows)
    qkv = tracer.convolve(parts, block.vector("ssm_conv1d.weight", channels, taps))
    decay, bias = block.vector("ssm_a", heads), block.vector("ssm_dt.bias", heads)
    norm = block.rms("ssm_norm", size)
    mixed = tracer.delta_rule(qkv, parts, key_heads, (decay, bias), norm, grouped, sigmoid_gate)
    return block.project(mixed, ssm_out=x.width)
