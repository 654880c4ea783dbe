"""Gated DeltaNet: a recurrent layer that stands in for attention, with a state of fixed size."""

from ntransformer.models.scope import Scope
from ntransformer.models.settings import require
from ntransformer.program.tracer import Node

HEAD_SIZES = (16, 32, 64, 128)
MAX_TAPS = 8


def gated_delta_net(block: Scope, x: Node) -> Node:
    settings, tracer = block.settings, block.tracer
    # GGUF borrows the names of Mamba's settings.
    key_heads, heads = settings.count("ssm.group_count"), settings.count("ssm.time_step_rank")
    size, taps = settings.count("ssm.state_size"), settings.count("ssm.conv_kernel")
    values = settings.count("ssm.inner_size", heads * size)
    require(size in HEAD_SIZES, f"DeltaNet heads {size} wide, not one of {HEAD_SIZES}")
    require(values == heads * size, "DeltaNet keys and values of different widths")
    require(heads % key_heads == 0, f"{heads} DeltaNet heads over {key_heads} key heads")
    require(1 < taps <= MAX_TAPS, f"a convolution of {taps} taps, not 2 to {MAX_TAPS}")

    channels = 2 * key_heads * size + values
    # Newer dense files merge each pair into one matrix, whose products stand in the same order.
    rows = {"attn_qkv_gate": channels + values}
    if not block.has("attn_qkv_gate"):
        rows = {"attn_qkv": channels, "attn_gate": values}
    if block.has("ssm_beta_alpha"):
        rows |= {"ssm_beta_alpha": 2 * heads}
    else:
        rows |= {"ssm_beta": heads, "ssm_alpha": heads}
    parts = block.project(x, **rows)
    qkv = tracer.convolve(parts, block.vector("ssm_conv1d.weight", channels, taps))
    decay, bias = block.vector("ssm_a", heads), block.vector("ssm_dt.bias", heads)
    mixed = tracer.delta_rule(qkv, parts, key_heads, decay, bias, block.rms("ssm_norm", size))
    return block.project(mixed, ssm_out=x.width)
