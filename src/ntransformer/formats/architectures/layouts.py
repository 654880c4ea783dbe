"""How the tensors of each architecture differ from Llama's. `convert` and `synth` write by this."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

QKV = ("attn_q", "attn_k", "attn_v")
ATTENTION = (*QKV, "attn_output")
STACKS = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")


@dataclass(frozen=True, slots=True)
class Layout:
    architecture: str
    interleaved: bool = False
    """The rows of Q and K are reordered, so that RoPE pairs neighbours."""
    biased: tuple[str, ...] = ()
    head_norms: bool = False
    gated_queries: bool = False
    sinks: bool = False
    ffn_norm: str = "ffn_norm"
    choice_bias: bool = False
    """Added to the router's scores when it chooses."""
    shared_gate: bool = False
    branch_norms: bool = False
    """Attention and the FFN each have a norm after them too, and attention a matrix of gates."""
    query_gain: float | None = None
    """The head norms have no weights in a checkpoint, but this multiplies the queries."""


LLAMA = Layout("llama", interleaved=True)
_QWEN3 = Layout("qwen3", head_norms=True)
_QWEN35 = Layout("qwen35", head_norms=True, gated_queries=True, ffn_norm="post_attention_norm")

LAYOUTS: Mapping[str, Layout] = MappingProxyType(
    {
        layout.architecture: layout
        for layout in (
            LLAMA,
            replace(LLAMA, architecture="mistral3"),
            Layout("qwen2", biased=QKV),
            _QWEN3,
            replace(_QWEN3, architecture="qwen3moe"),
            _QWEN35,
            replace(_QWEN35, architecture="qwen35moe", shared_gate=True),
            replace(_QWEN35, architecture="qwen3next", shared_gate=True),
            replace(_QWEN35, architecture="qwen4exp", shared_gate=True),
            replace(LLAMA, architecture="smollm3"),
            replace(LLAMA, architecture="muse-glimmer", head_norms=True, branch_norms=True),
            replace(LLAMA, architecture="granite"),
            replace(LLAMA, architecture="granitemoe"),
            Layout("gemma4"),
            Layout("deepseek2", choice_bias=True),
            Layout("inkling2", choice_bias=True),
            Layout("inkling2_loop", choice_bias=True),
            Layout("glm4moe", ffn_norm="post_attention_norm", choice_bias=True),
            Layout(
                "gpt-oss",
                biased=(*ATTENTION, "ffn_gate_inp", *STACKS),
                sinks=True,
                ffn_norm="post_attention_norm",
            ),
        )
    }
)
