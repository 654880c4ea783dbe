"""The sizes of Inkling 2's layers. `Shape` has those of its global heads."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ntransformer.formats.architectures.streams import Sizes

UNQUANTIZED = (
    *("k_conv", "v_conv", "post_conv", "_clip", "_query", "attn_rel_bias"),
    *("ctrl_down", "ctrl_gain", "ctrl_forget"),
)
"""The endings of the roles that stay F32."""

MESSAGES = ("q", "k", "v", "ffn")


class Loop(NamedTuple):
    start: int
    end: int
    passes: int
    gate_rank: int


@dataclass(frozen=True, slots=True)
class Inkling:
    sliding: tuple[bool, ...]
    """For each layer."""
    window: int
    extent: int
    """How far back the bias of a global layer reaches."""
    block: int
    """So many layers' outputs are summed before they join the mix."""
    loop: Loop | None = None
    padding: int = 0
    """Rows of the tables that are no token."""
    rank: int = 16
    taps: int = 4
    head_limit: float = 512**0.5
    bias_limit: float = 8.0
    growth: float = 0.1
    period: int = 8192
    caps: tuple[float, float] = (4.0, 25.0)

    def with_layers(self, layers: int) -> "Inkling":
        loop = self.loop and self.loop._replace(
            end=min(self.loop.end, layers // self.block * self.block)
        )
        sliding = tuple(np.resize(self.sliding, layers).tolist())
        return replace(self, sliding=sliding, loop=loop if loop and loop.end > loop.start else None)

    def settings(self, vocabulary: int) -> dict[str, object]:
        keys = ("loop.start", "loop.end", "loop.count", "loop.gate_rank")
        return {
            "rope.dimension_count": 0,
            "vocab_size_unpadded": vocabulary - self.padding,
            "attention.sliding_window": self.window,
            "attention.sliding_window_pattern": np.array(self.sliding),
            "attention.relative_length": self.rank,
            "attention.relative_extent": self.extent,
            "attention.relative_clip": self.bias_limit,
            "attention.qk_clip": self.head_limit,
            "attention.log_scale_floor": self.period,
            "attention.log_scale_alpha": self.growth,
            "attn_res.block_size": self.block,
            "shortconv.l_cache": self.taps,
            "activation.situ_beta": self.caps[0],
            "activation.situ_linear_beta": self.caps[1],
            **dict(zip(keys, self.loop or (), strict=False)),
        }

    def attention_shapes(
        self, layer: int, width: int, heads: int, kv_heads: int, size: int
    ) -> dict[str, Sizes]:
        slides, shapes = self.sliding[layer], dict[str, Sizes]()
        if layer:
            shapes["attn_res_query"] = (width,) if slides else (3, width)
        if self.loop and self.loop.start <= layer < self.loop.end:
            shapes["loop_msg_query"], rank = (len(MESSAGES), width), self.loop.gate_rank
            for name in (f"loop_{each}_ctrl" for each in MESSAGES):
                shapes[f"{name}_down"] = (rank, 2 * width)
                shapes[f"{name}_gain"] = shapes[f"{name}_forget"] = (width, rank)
        norms = ["attn_norm"] if slides else [f"attn_{x}_inp_norm" for x in "qkv"]
        shapes |= dict.fromkeys(norms, (width,)) | {
            "attn_q": (heads * size, width),
            "attn_rel": (heads * self.rank, width),
            "attn_sink_proj": (heads, width),
        }
        for name in ("attn_k", "attn_v"):
            shapes[name] = (kv_heads * size, width)
            shapes |= {} if slides else {f"{name}_conv_proj": (kv_heads * self.taps, width)}
            shapes[f"{name}_conv"] = (kv_heads * size, self.taps)
        return shapes | {
            "attn_q_clip": (heads, size),
            "attn_rel_clip": (heads, self.rank),
            "attn_rel_bias": (self.window if slides else self.extent, self.rank),
            "attn_gate": (heads * size, width),
            "attn_output": (width, heads * size),
            "attn_post_conv": (width, self.taps),
        }

    def ffn_shapes(self, width: int, experts: int, hidden: int) -> dict[str, Sizes]:
        return {
            "ffn_res_query": (width,),
            "ffn_gate_up_exps": (experts, 2 * hidden, width),
            "ffn_down_exps": (experts, width, hidden),
            "ffn_post_conv": (width, self.taps),
        }
