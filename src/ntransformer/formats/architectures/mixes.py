"""Which type each matrix has in a file called Q4_K_M and the like.

The table records what `llama-quantize` gives the shapes of `synth`. The IQ mixes are those made
with an importance matrix, as published files are. It keeps MXFP4 for experts, so for a dense model
that mix is our own. Below 3 bits it counts a shared expert as a layer of its own when it favours
the first `ffn_down`s, and this table does not.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

from ntransformer.formats import quant as q
from ntransformer.formats.architectures.layouts import STACKS
from ntransformer.formats.architectures.shape import (
    EMBEDDING,
    HEAD,
    Shape,
    layer_of,
    role,
    stays_f32,
)
from ntransformer.formats.quant import QuantType

Layers = Callable[[int], range | set[int]]
"""Picks layers, given how many there are."""


def _first(count: int) -> Layers:
    return lambda layers: range(count)


def _first_part(parts: int) -> Layers:
    return lambda layers: range(layers // parts)


def _ends_and_every_third(layers: int) -> set[int]:
    eighth = layers // 8
    return {*range(eighth), *range(eighth + 2, layers, 3), *range(7 * layers // 8, layers)}


@dataclass(frozen=True, slots=True)
class Mix:
    file_type: int
    """The number under which `general.file_type` names the mix."""
    base: QuantType
    head: QuantType = q.Q6_K
    roles: Mapping[str, QuantType] = field(default_factory=dict)
    """Matrices that differ from `base` in every layer."""
    favoured: Mapping[str, tuple[Layers, QuantType]] = field(default_factory=dict)
    """Matrices that get more bits in some layers."""
    shared_values: QuantType | None = None
    """For `attn_v` when four or more heads share a KV head, which makes it small."""
    favours_70b: bool = True
    """Whether a 70B model gets Q5_K for an `attn_v` that would be Q3_K or Q4_K."""


def _low_bit(file_type: int, base: QuantType, better: QuantType, output: QuantType) -> Mix:
    roles = {"token_embd": better, "attn_v": better, "attn_output": output}
    favoured = {"ffn_down": (_first_part(8), better)}
    return Mix(file_type, base, q.Q5_K, roles, favoured, shared_values=q.Q4_K, favours_70b=False)


def _medium(file_type: int, base: QuantType) -> Mix:
    favoured = dict.fromkeys(("attn_v", "ffn_down"), (_ends_and_every_third, q.Q6_K))
    return Mix(file_type, base, favoured=favoured)


def _outputs(type: QuantType) -> dict[str, QuantType]:
    return dict.fromkeys(("attn_v", "attn_output", "ffn_down"), type)


MIXES: Mapping[str, Mix] = MappingProxyType(
    {
        "f32": Mix(0, q.F32, head=q.F32),
        "f16": Mix(1, q.F16, head=q.F16),
        "bf16": Mix(32, q.BF16, head=q.BF16),
        "q4_0": Mix(2, q.Q4_0),
        "q4_1": Mix(3, q.Q4_1),
        "q5_0": Mix(8, q.Q5_0),
        "q5_1": Mix(9, q.Q5_1),
        "q8_0": Mix(7, q.Q8_0, head=q.Q8_0),
        "q2_k": Mix(10, q.Q2_K, roles=_outputs(q.Q3_K), shared_values=q.Q4_K),
        "q3_k_s": Mix(11, q.Q3_K),
        "q3_k_m": Mix(
            12,
            q.Q3_K,
            roles=_outputs(q.Q4_K),
            favoured={"attn_v": (_first(2), q.Q5_K), "ffn_down": (_first_part(16), q.Q5_K)},
        ),
        "q3_k_l": Mix(13, q.Q3_K, roles=_outputs(q.Q5_K)),
        "q4_k_s": Mix(
            14,
            q.Q4_K,
            favoured={"attn_v": (_first(4), q.Q5_K), "ffn_down": (_first_part(8), q.Q5_K)},
        ),
        "q4_k_m": _medium(15, q.Q4_K),
        "q5_k_s": Mix(16, q.Q5_K),
        "q5_k_m": _medium(17, q.Q5_K),
        "q6_k": Mix(18, q.Q6_K),
        "iq1_s": _low_bit(24, q.IQ1_S, better=q.Q2_K, output=q.IQ2_XXS),
        "iq1_m": _low_bit(31, q.IQ1_M, better=q.Q2_K, output=q.IQ2_XXS),
        "iq2_xxs": _low_bit(19, q.IQ2_XXS, better=q.Q2_K, output=q.IQ2_XXS),
        "iq2_xs": _low_bit(20, q.IQ2_XS, better=q.Q2_K, output=q.IQ2_XS),
        "iq2_s": _low_bit(28, q.IQ2_XS, better=q.IQ3_S, output=q.IQ3_S),
        "iq2_m": _low_bit(29, q.IQ2_S, better=q.IQ3_S, output=q.IQ3_S),
        "iq3_xxs": Mix(
            23,
            q.IQ3_XXS,
            head=q.Q5_K,
            roles={
                "token_embd": q.IQ3_S,
                "attn_q": q.IQ2_S,
                "attn_k": q.IQ2_S,
                "attn_output": q.IQ3_S,
            },
            shared_values=q.Q4_K,
        ),
        "iq3_s": Mix(26, q.IQ3_S, shared_values=q.Q4_K),
        "iq3_m": Mix(
            27,
            q.IQ3_S,
            roles={"attn_v": q.Q4_K, "attn_output": q.Q4_K},
            favoured={"ffn_down": (_first_part(8), q.Q4_K)},
        ),
        "iq4_nl": Mix(25, q.IQ4_NL, shared_values=q.Q5_K),
        "iq4_xs": Mix(30, q.IQ4_XS, shared_values=q.Q5_K),
        "q1_0": Mix(40, q.Q1_0),
        "q2_0": Mix(41, q.Q2_0, roles={"token_embd": q.Q4_K}),
        "nvfp4": Mix(39, q.NVFP4),
        "mxfp4": Mix(38, q.MXFP4, head=q.Q8_0, roles={"token_embd": q.Q8_0}),
    }
)

_NARROW = MappingProxyType(
    {q.Q2_0: q.Q4_0, q.Q2_K: q.Q4_0, q.Q3_K: q.Q4_0, q.Q4_K: q.Q5_0, q.Q5_K: q.Q5_1, q.Q6_K: q.Q8_0}
)
"""Stand-ins for rows that are no multiple of 256 values. The IQ types become IQ4_NL."""


def matrix_types(mix: Mix, shape: Shape, layers: int | None = None) -> dict[str, QuantType]:
    """By tensor name. `layers` spreads the shape's mix over another number of layers."""
    cut = shape.with_layers(layers or shape.layers)
    types = {}
    for name, sizes in cut.tensor_shapes().items():
        if stays_f32(name, sizes):
            continue
        if name == (EMBEDDING if shape.tied else HEAD):
            type, stand_in = mix.head, q.Q8_0
        else:
            type = _wanted(mix, shape, name, cut.blocks)
            stand_in = _NARROW.get(type, q.IQ4_NL)
        types[name] = stand_in if sizes[-1] % type.block_size else type
    return types


def _wanted(mix: Mix, shape: Shape, name: str, layers: int) -> QuantType:
    if shape.experts:
        if role(name) in STACKS and shape.experts.type:
            return shape.experts.type
        if role(name) not in STACKS and mix.base == q.MXFP4:
            return q.Q8_0
    kind = role(name).removesuffix("_exps").removesuffix("_shexp")
    if kind in ("attn_qkv", "attn_qkv_gate"):
        kind = "attn_v"
    type = mix.roles.get(kind, mix.base)
    if kind in mix.favoured:
        pick, better = mix.favoured[kind]
        if layer_of(name) in pick(layers):
            type = better
    if kind == "attn_v":
        if mix.shared_values and shape.heads >= 4 * shape.kv_heads:
            type = mix.shared_values
        is_70b = shape.layers == 80 and shape.heads > shape.kv_heads
        if mix.favours_70b and is_70b and type in (q.Q3_K, q.Q4_K):
            type = q.Q5_K
    return type
