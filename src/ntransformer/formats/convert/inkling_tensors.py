"""Where Inkling 2's tensors lie in its checkpoints, which share few names with other families'."""

import math
from collections.abc import Callable
from types import MappingProxyType

from ntransformer.formats.architectures.inkling import MESSAGES, Inkling
from ntransformer.formats.architectures.streams import Sizes
from ntransformer.formats.convert.checkpoint import Stored
from ntransformer.formats.convert.parts import Part

_PREFIX = "model.llm."

_NAMES = MappingProxyType(
    {
        "token_embd": "embed.weight",
        "token_embd_norm": "embed_norm.weight",
        "output_res_query": "attn_res.output_query",
        "output_norm": "norm.weight",
        "output": "unembed.weight",
        "attn_norm": "attn_norm.weight",
        **{f"attn_{x}_inp_norm": f"{x}_input_norm.weight" for x in "qkv"},
        "attn_q": "attn.wq_du.weight",
        "attn_rel": "attn.wr_du.weight",
        **{f"attn_{x}": f"attn.w{x}_dv.weight" for x in "kv"},
        **{f"attn_{x}_conv": f"attn.{x}_sconv.weight" for x in "kv"},
        **{f"attn_{x}_conv_proj": f"attn.{x}_sconv.weight_proj" for x in "kv"},
        **{f"attn_{x}_clip": f"attn.{x}_l2_clip.scale" for x in ("q", "rel")},
        "attn_rel_bias": "attn.rel_logits_proj.proj",
        "attn_sink_proj": "attn.attn_sink_proj.weight",
        "attn_gate": "attn.gate_attn.weight",
        "attn_output": "attn.wo_ud.weight",
        "attn_post_conv": "attn_sconv.weight",
        "ffn_norm": "mlp_norm.weight",
        "ffn_gate_inp": "mlp.gate.weight",
        "exp_probs_b": "mlp.gate.bias",
        "ffn_gate_up_exps": "mlp.experts.w13_weight",
        "ffn_down_exps": "mlp.experts.w2_weight",
        "ffn_post_conv": "mlp_sconv.weight",
        **{
            f"loop_{ours}_ctrl_{part}": f"controllers.{theirs}.{part}_weight"
            for ours, theirs in zip(MESSAGES, ("attn", "k", "v", "mlp"), strict=True)
            for part in ("down", "gain", "forget")
        },
    }
)


def inkling_parts(
    take: Callable[[str, Sizes], Stored], model: Inkling, layer: int | None, kind: str, sizes: Sizes
) -> list[Part]:
    rows = range(math.prod(sizes[:-1]))
    if layer is None:
        return [Part(take(_PREFIX + _NAMES[kind], sizes), rows)]
    if kind in ("attn_res_query", "ffn_res_query"):
        # The first layer's attention has nothing to mix.
        name = f"mlp_queries.{layer}" if kind == "ffn_res_query" else f"attn_queries.{layer - 1}"
        return [Part(take(f"{_PREFIX}attn_res.{name}", sizes), rows)]
    if kind == "loop_msg_query" and (loop := model.loop):
        # Two tables have two rows for each layer: for Q and the FFN, and for K and V.
        both, at = (2 * (loop.end - loop.start), sizes[1]), 2 * (layer - loop.start)
        outer, inner = (
            take(f"{_PREFIX}middle_cycle_cross_pass_{name}queries", both) for name in ("", "kv_")
        )
        places = ((outer, at), (inner, at), (inner, at + 1), (outer, at + 1))
        return [Part(table, range(row, row + 1)) for table, row in places]
    name = f"{_PREFIX}layers.{layer}.{_NAMES[kind]}"
    if kind == "attn_rel_bias":
        return [Part(take(name, sizes[::-1]), range(sizes[1]), transposed=True)]
    if kind in ("attn_k_conv", "attn_v_conv") and not model.sliding[layer]:
        newest_first = take(name.replace(".weight", ".static_w"), sizes[::-1])
        taps = range(sizes[1])
        return [Part(newest_first, taps, transposed=True, change=lambda x: x[:, ::-1])]
    if kind == "ffn_gate_up_exps":  # Gate and up take turns.
        whole, each = take(name, sizes), sizes[1]
        return [
            Part(whole, rows[first + half : first + each : 2])
            for first in rows[::each]
            for half in range(2)
        ]
    return [Part(take(name, sizes), rows)]
