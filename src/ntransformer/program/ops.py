"""The ops that a device must run, and the flat program made of them.

Ops are coarse on purpose: each is about one kernel at one row, so there is no fusing left for a
device to discover.
"""

from dataclasses import dataclass

from ntransformer.formats.tensor import Tensor


@dataclass(frozen=True, slots=True)
class Value:
    """F32 activations, `width` to a row and rows contiguous. One op writes it, once."""

    id: int
    width: int
    per_output: bool = False
    """Has a row for each of the batch's outputs instead of one for each token."""


@dataclass(frozen=True, slots=True)
class Norm:
    """RMSNorm: x / sqrt(mean(x²) + epsilon) · weight. The weight is F32."""

    weight: Tensor
    epsilon: float


@dataclass(frozen=True, slots=True)
class Rope:
    """Rotates the first `dims` values of each head, in adjacent pairs.

    Pair i turns by position · scale · base^(-2i / dims) / factors[i].
    """

    dims: int
    base: float
    scale: float = 1.0
    factors: Tensor | None = None


@dataclass(frozen=True, slots=True)
class KvState:
    """What an attention layer keeps for every token: a key and a value for each head."""

    heads: int
    head_size: int


@dataclass(frozen=True, slots=True)
class Embed:
    """Decodes each token's row of `table`. The rows come with the batch; the table stays away."""

    table: Tensor
    dst: Value


@dataclass(frozen=True, slots=True)
class Angles:
    """Each token's rotation as (cos, sin) pairs, worked out once for all layers."""

    rope: Rope
    dst: Value


@dataclass(frozen=True, slots=True)
class Linear:
    """Multiplies `src`, normed first if there is a `norm`, by each of `weights`.

    The products stand side by side in `dst`. If `gated`, there are two and `dst` is
    silu(first) · second. A `residual` is added last; it never goes with `gated`.
    """

    src: Value
    weights: tuple[Tensor, ...]
    dst: Value
    norm: Norm | None = None
    gated: bool = False
    residual: Value | None = None


@dataclass(frozen=True, slots=True)
class Attention:
    """Rotates Q and K, stores K and V in the pages of `Program.states[state]`, then attends.

    `qkv` holds `heads` queries, then the keys, then the values. Query head h reads KV head
    h // (heads / kv.heads). `angles.width` values of each head are rotated.
    """

    qkv: Value
    angles: Value
    dst: Value
    heads: int
    kv: KvState
    state: int
    scale: float


@dataclass(frozen=True, slots=True)
class Pick:
    """Keeps the rows whose output the batch wants."""

    src: Value
    dst: Value


Op = Embed | Angles | Linear | Attention | Pick


@dataclass(frozen=True, slots=True)
class Group:
    """Consecutive ops whose matrices the planner treats as one: "attention", "ffn" or "head"."""

    kind: str
    layer: int | None
    ops: range


@dataclass(frozen=True, slots=True)
class Program:
    ops: tuple[Op, ...]
    groups: tuple[Group, ...]
    states: tuple[KvState, ...]
    logits: Value

    @property
    def table(self) -> Tensor:
        return next(op.table for op in self.ops if isinstance(op, Embed))

    @property
    def vectors(self) -> list[Tensor]:
        return list(dict.fromkeys(vector for op in self.ops for vector in vectors(op)))


def inputs(op: Op) -> tuple[Value, ...]:
    match op:
        case Linear():
            return (op.src,) if op.residual is None else (op.src, op.residual)
        case Attention():
            return (op.qkv, op.angles)
        case Pick():
            return (op.src,)
        case _:
            return ()


def matrices(op: Op) -> tuple[Tensor, ...]:
    """The op's large weights, which may live in any tier."""
    return op.weights if isinstance(op, Linear) else ()


def vectors(op: Op) -> tuple[Tensor, ...]:
    """The op's small F32 weights, which are always resident."""
    if isinstance(op, Linear) and op.norm is not None:
        return (op.norm.weight,)
    if isinstance(op, Angles) and op.rope.factors is not None:
        return (op.rope.factors,)
    return ()
