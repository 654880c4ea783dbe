"""The ops that a device must run, and the flat program made of them.

A model is traced into plain ops, and `fusion.fuse` folds norms, activations, scales and sums into
their neighbours, so that at one row each op is about one kernel. What cannot be folded runs as is.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any

from ntransformer.formats.tensor import Tensor
from ntransformer.program.states import KvState, RecurrentState


class Activation(IntEnum):
    """How a gate g and the value u beside it make a hidden value. Kernels know the numbers."""

    SILU = 1
    """silu(g) · u."""
    GELU = 2
    """g · (1 + tanh(sqrt(2 / π) · (g + 0.044715 g³))) / 2 · u."""
    CLAMPED = 3
    """g · sigmoid(1.702 g) · (u + 1), with g held below 7 and u within ±7, as in gpt-oss."""
    CAPPED = 4
    """4 tanh(g / 4) · sigmoid(g) · 25 tanh(u / 25), as in Inkling."""


@dataclass(frozen=True, slots=True)
class Value:
    """F32 activations, `width` to a row and rows contiguous. One op writes it, once.

    An op that only changes state has a `dst` of no width.
    """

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

    Pair i turns by position · scale · base^(-2i / dims) / factors[i], and grows by `magnitude`.
    """

    dims: int
    base: float
    scale: float = 1.0
    factors: Tensor | None = None
    ramp: tuple[float, float] | None = None
    """YaRN: pairs up to the first number have a scale of 1, pairs from the second on have `scale`,
    and between them it changes linearly."""
    magnitude: float = 1.0
    shift: int = 0
    """Added to the position."""


@dataclass(frozen=True, slots=True)
class Embed:
    """Decodes each token's row of `table`. The rows come with the batch; the table stays away."""

    table: Tensor
    dst: Value
    scale: float = 1.0


@dataclass(frozen=True, slots=True)
class RopeTable:
    """Each token's rotation as (cos, sin) pairs, worked out once for all layers."""

    rope: Rope
    dst: Value


@dataclass(frozen=True, slots=True)
class RmsNorm:
    src: Value
    dst: Value
    norm: Norm | None
    epsilon: float = 0.0
    """In place of a `norm`, for one with no weight."""
    groups: int = 1
    """So many equal parts of a row are each normed by themselves. They may share one weight."""


@dataclass(frozen=True, slots=True)
class Add:
    src: Value
    branch: Value
    dst: Value


@dataclass(frozen=True, slots=True)
class Scale:
    src: Value
    dst: Value
    factor: float
    weight: Tensor | None = None
    """One more factor."""


@dataclass(frozen=True, slots=True)
class Cap:
    """limit · tanh(src / limit)."""

    src: Value
    dst: Value
    limit: float


@dataclass(frozen=True, slots=True)
class Activate:
    """The first half of `src` has the gates, and the second half their values."""

    src: Value
    dst: Value
    activation: Activation


@dataclass(frozen=True, slots=True)
class Concatenate:
    """Each row of `dst` is that of `left` and then that of `right`."""

    left: Value
    right: Value
    dst: Value


@dataclass(frozen=True, slots=True)
class Slice:
    """The columns from `first` on, or if `activated` their SiLU."""

    src: Value
    dst: Value
    first: int
    activated: bool = False


@dataclass(frozen=True, slots=True)
class MixStreams:
    """The mean of src · sigmoid(gates) over the streams, which stand side by side in both."""

    src: Value
    gates: Value
    dst: Value


@dataclass(frozen=True, slots=True)
class AddToStreams:
    """Adds branch · 2 sigmoid(g) to each stream of `src`. `gates` ends with a g for each."""

    src: Value
    branch: Value
    gates: Value
    dst: Value


@dataclass(frozen=True, slots=True)
class GateByKey:
    """For each stream, src · sigmoid(sign(m) · sqrt(|m|)), where m = key @ query / sqrt(width)."""

    src: Value
    keys: Value
    queries: Value
    dst: Value


@dataclass(frozen=True, slots=True)
class MixBlocks:
    """Attention over the depth: a mix of `src`, normed with no weight, and each of the `blocks`.

    The shares are the softmax of their products with that `row` of `queries`, over sqrt(width).
    """

    src: Value
    blocks: Value | None
    queries: Tensor
    dst: Value
    row: int
    epsilon: float

    @property
    def count(self) -> int:
        """Of the blocks, which stand side by side."""
        return self.blocks.width // self.src.width if self.blocks else 0


@dataclass(frozen=True, slots=True)
class Blend:
    """x · (1 - tanh(f)) + m · tanh(g), where `src` has x and then m, and `gates` g and then f."""

    src: Value
    gates: Value
    dst: Value


@dataclass(frozen=True, slots=True)
class Linear:
    """Multiplies `src`, normed first if there is a `norm`, by each of `weights`.

    The products stand side by side in `dst`, which is (product + bias) · scale + residual.
    With an `activation` there are two, a gate and its value, and no bias, scale or residual.
    """

    src: Value
    weights: tuple[Tensor, ...]
    dst: Value
    norm: Norm | None = None
    activation: Activation | None = None
    residual: Value | None = None
    biases: tuple[Tensor | None, ...] = ()
    """Empty, or one for each of `weights`."""
    scale: float = 1.0
    multipliers: tuple[Tensor | None, ...] = ()
    """Likewise. Each is one value, which its product is multiplied by before all else."""


@dataclass(frozen=True, slots=True)
class HeadLinear:
    """Multiplies the start of each head by its own matrix of `weight`, [heads, rows, columns].

    In `dst`, the rest of the head comes as it is, and then the products.
    """

    src: Value
    weight: Tensor
    dst: Value

    @property
    def passed(self) -> int:
        return self.src.width // self.weight.shape[0] - self.weight.columns


@dataclass(frozen=True, slots=True)
class QkNorm:
    """Brings queries, keys and values into the form that `Attention` takes.

    Each query and key is normed by itself. Then its first `halves` values are interleaved, value
    i + halves / 2 coming after value i, so that rotating adjacent pairs rotates halves. Queries and
    keys move alike, so their products stay the same. If `gated`, each query in `src` is followed by
    as many values for `Gate`, which `dst` leaves out.

    If `src` ends with the keys, those serve as the values too. If it ends with the queries, so
    does `dst`.
    """

    src: Value
    dst: Value
    heads: int
    kv: KvState
    halves: int = 0
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    gated: bool = False
    value_epsilon: float = 0.0
    """If given, each value is normed too, with no weight."""

    @property
    def sides(self) -> int:
        """How many of keys and values `src` has."""
        queries = self.heads * (2 if self.gated else 1)
        return (self.src.width // self.kv.head_size - queries) // self.kv.heads


@dataclass(frozen=True, slots=True)
class ClipHeads:
    """Brings queries, keys and values into `Attention`'s form, where lengths are only limited.

    To clip x is to multiply it by min(1, limit / (|x| + 1e-6)). Each of the queries that `queries`
    starts with is multiplied by its row of `gains` and clipped, and at position p it then grows by
    1 + growth · ln(max(1, (p + 1) / period)). Keys are clipped, and values normed with no weight.
    """

    queries: Value
    keys: Value
    values: Value
    gains: Tensor
    dst: Value
    limit: float
    epsilon: float
    growth: float = 0.0
    period: int = 1


@dataclass(frozen=True, slots=True)
class DistanceBias:
    """Makes `Attention.bias`. `src` ends with a short vector for each head, and then their sinks.

    Each vector is treated as `ClipHeads` treats a query. Its product with row d of `table` is the
    bias of a key d positions back.
    """

    src: Value
    gains: Tensor
    table: Tensor
    dst: Value
    limit: float
    growth: float = 0.0
    period: int = 1


@dataclass(frozen=True, slots=True)
class Attention:
    """Rotates Q and K, stores K and V in the pages of `Program.states[state]`, then attends.

    `qkv` holds `heads` queries, then the keys, then the values. Query head h reads KV head
    h // (heads / kv.heads). `angles.width` values of each head are rotated. If `qkv` has only the
    queries, an earlier op has stored the rest.
    """

    qkv: Value
    angles: Value
    dst: Value
    heads: int
    kv: KvState
    state: int
    scale: float
    sinks: Tensor | None = None
    """For each head, a score that joins the softmax but has no value."""
    growth: float = 0.0
    period: int = 1
    """A query at position p is also multiplied by 1 + growth · ln(1 + floor(p / period))."""
    chosen: Value | None = None
    """From `Index`. Each token then sees only those, and there is no window or growth."""
    bias: Value | None = None
    """For each head, what is added to the scores of the last `extent` positions, the token's own
    last, and then a sink."""

    @property
    def extent(self) -> int:
        return self.bias.width // self.heads - 1 if self.bias else 0

    @property
    def stores(self) -> bool:
        return self.qkv.width > self.heads * self.kv.head_size


@dataclass(frozen=True, slots=True)
class StoreKv:
    """Stores K and V as `Attention` does, and attends to nothing."""

    qkv: Value
    angles: Value
    dst: Value
    heads: int
    kv: KvState
    state: int


@dataclass(frozen=True, slots=True)
class PoolKey:
    """`src` has queries and then one key. `dst` has the queries, and the mean of that key and
    those of the `block` - 1 tokens before it. The state is a `History` of the key."""

    src: Value
    dst: Value
    head_size: int
    block: int
    state: int


@dataclass(frozen=True, slots=True)
class Index:
    """Chooses what each token attends to, by the keys that `StoreKv` has left in a latent.

    Positions form blocks, and a block has the key of its last one. Its score is the sum of the
    positive products with the token's rotated queries. A token gets its best whole blocks, the
    earliest among equals, and the unfinished one. `dst` has the count of those tokens, their
    indices in the sequence by rising position, and then zeros.
    """

    qkv: Value
    angles: Value
    dst: Value
    heads: int
    kv: KvState
    state: int
    block: int

    @property
    def kept(self) -> int:
        """The most whole blocks."""
        return self.dst.width // self.block - 1


@dataclass(frozen=True, slots=True)
class Gate:
    """Multiplies each head of `src` by the sigmoid of what follows its query in `gates`.

    If they are as wide as `src`, they hold nothing else.
    """

    src: Value
    gates: Value
    dst: Value
    head_size: int


@dataclass(frozen=True, slots=True)
class Convolve:
    """silu of a causal convolution along the tokens, of each of the first `dst.width` values.

    `weight` is [channels, taps], of any float type, and its last tap is for the newest token. The
    taps are `dilation` tokens apart. The inputs that later tokens need are kept in
    `Program.recurrents[state]`, a `History`.

    With a `gain` there is no silu: `dst` is (the convolution + the input) · gain + residual. With
    `heads` too, `src` goes on with taps for each head, the newest first, that add to its channels'.
    """

    src: Value
    weight: Tensor
    dst: Value
    state: int
    dilation: int = 1
    gain: float = 0.0
    heads: int = 0
    residual: Value | None = None


@dataclass(frozen=True, slots=True)
class DeltaRule:
    """Gated DeltaNet. Each head keeps a square matrix S in `Program.recurrents[state]`.

    `qkv` holds `key_heads` queries, as many keys, then `heads` values. Head h reads query and key
    h % key_heads, each divided by sqrt(sum of squares + norm.epsilon). `gates` ends with z (as
    wide as `dst`), b and a (one for each head). For each token in turn:

        S = S · exp(decay[h] · softplus(a + decay_bias[h]))
        S = S + outer(k, sigmoid(b) · (v - k @ S))
        dst = norm(q @ S / sqrt(head_size)) · silu(z)

    If `grouped`, the heads that share a key are neighbours instead, and each such group has its b
    and then its a.
    """

    qkv: Value
    gates: Value
    dst: Value
    key_heads: int
    heads: int
    decay: Tensor
    decay_bias: Tensor
    norm: Norm
    state: int
    grouped: bool = False
    sigmoid_gate: bool = False
    """sigmoid(z) in place of silu(z)."""

    @property
    def head_size(self) -> int:
        return self.dst.width // self.heads


@dataclass(frozen=True, slots=True)
class Recall:
    """Gives each token what `Remember` has of the token before it: its parent, in a tree.

    That is zero before a sequence's first token. If the token before is itself new in this step,
    it is that one's row of `src`. Without a `src`, no new token may follow another.
    """

    src: Value | None
    dst: Value
    state: int


@dataclass(frozen=True, slots=True)
class Remember:
    """Keeps the rows for `Recall`, in `Program.recurrents[state]`, a `History` of one row."""

    src: Value
    dst: Value
    state: int


@dataclass(frozen=True, slots=True)
class Route:
    """Chooses experts. `dst` holds their numbers, best first, and then their weights.

    The scores are the softmax of `logits`, or each one's sigmoid. The largest of score + bias win,
    the lowest number among equals. A weight is the score without the bias, divided by the sum of
    the chosen ones if `normalized`, times `scale`. `src` is what the experts will read.

    With `groups` of neighbours, a group counts for the sum of its two largest, and experts are
    chosen only from the best `groups_used`.
    """

    logits: Value
    src: Value
    dst: Value
    layer: int
    """Counts the program's routes from 0."""
    sigmoid: bool = False
    bias: Tensor | None = None
    normalized: bool = True
    scale: float = 1.0
    groups: int = 1
    groups_used: int = 1

    @property
    def used(self) -> int:
        return self.dst.width // 2


@dataclass(frozen=True, slots=True)
class Stack:
    """One matrix of every expert: `rows` rows from `first_row` on, of [experts, rows, columns]."""

    tensor: Tensor
    rows: int
    first_row: int = 0
    bias: Tensor | None = None
    """[experts, rows]."""
    multiplier: Tensor | None = None
    """[experts]. Of the product, before the bias."""

    def matrix(self, expert: int) -> Tensor:
        whole = self.tensor
        skipped = (expert * whole.shape[1] + self.first_row) * whole.row_bytes
        return replace(
            whole,
            name=f"{whole.name}[{expert}, {self.first_row}]",
            shape=(self.rows, whole.columns),
            offset=whole.offset + skipped,
        )


@dataclass(frozen=True, slots=True)
class Experts:
    """Runs a gated FFN for each of a token's `choices`. The results stand side by side in `dst`.

    The matrices are found through a table, at the address named `pointer_table(layer)`: for each
    expert three 64-bit addresses, of gate, up and down. Where they are 0, that part of `dst` is
    left alone, so the op may be run several times over with different experts at hand.
    """

    src: Value
    choices: Value
    dst: Value
    gate: Stack
    up: Stack
    down: Stack
    layer: int
    norm: Norm | None = None
    activation: Activation = Activation.SILU
    repeats: int | None = None
    """The `layer` that ran these experts first, in a model with a loop."""

    @property
    def home(self) -> int:
        """The layer by which its experts are numbered."""
        return self.layer if self.repeats is None else self.repeats

    @property
    def count(self) -> int:
        return self.gate.tensor.shape[0]

    @property
    def used(self) -> int:
        return self.choices.width // 2

    @property
    def stacks(self) -> tuple[Stack, Stack, Stack]:
        return self.gate, self.up, self.down


@dataclass(frozen=True, slots=True)
class CombineExperts:
    """(sum of weight · result, in the order chosen, + shared · sigmoid(gate)) · scale + residual.

    `shared_gate` is one value wide. Without it the shared expert counts in full.
    """

    results: Value
    choices: Value
    dst: Value
    layer: int
    shared: Value | None = None
    shared_gate: Value | None = None
    scale: float = 1.0
    residual: Value | None = None


@dataclass(frozen=True, slots=True)
class GatherRows:
    """Keeps the rows whose output the batch wants."""

    src: Value
    dst: Value


@dataclass(frozen=True, slots=True)
class Send:
    """Puts `src` in the mailbox for the other device: see mailbox.py. No model traces to this."""

    src: Value
    dst: Value


@dataclass(frozen=True, slots=True)
class Receive:
    """Takes `dst` from the mailbox, where the other device has left it."""

    dst: Value


@dataclass(frozen=True, slots=True)
class AwaitHost:
    """Holds a GPU back until the CPU has answered that job. If it `posts`, it asks for it first."""

    dst: Value
    job: int
    posts: bool = False


@dataclass(frozen=True, slots=True)
class Deal:
    """Divides the chosen experts that a GPU lacks between the CPU and the link, and posts the job.

    The CPU takes the least used, since its time grows with an expert's rows and the link's does
    not. In units of the link's time for one expert, it needs `cpu_first` for an expert's first row
    and `cpu_more` for each other, and the link starts `lead` later. It takes each expert that it
    would have done no later than the link would, and any beyond `waves` times `slots`. If the
    layer was `foreseen`, the likeliest among equals are the CPU's, since it has read those ahead.

    Each `wave` copies that many more from `ram_table(layer)` to `passing_slots(layer)`, and lists
    them in `AT_HAND` for the next `Experts`. The first lists the resident ones too, and marks the
    CPU's in `FOR_CPU` for `CombineExperts`. If `passing_slots` is bound to 0 it copies nothing, and
    the link's share is left to whoever reads the posted choices.
    """

    choices: Value
    dst: Value
    layer: int
    job: int
    count: int
    slots: int
    slot_bytes: int
    waves: int = 0
    wave: int = 0
    cpu_first: float = 0.0
    cpu_more: float = 0.0
    lead: float = 0.0
    foreseen: bool = False


@dataclass(frozen=True, slots=True)
class Foresee:
    """Names to the CPU the experts that a GPU lacks and that its `job` is likely to want.

    `logits` are those of that layer's router, run early. Only the first row counts, and `bias` is
    added to its sigmoids. The CPU only reads them into its caches, so no result can change.
    Each expert's place goes to `foreseen_places(layer)`, for `Deal`. A `Routing` replaces them.
    """

    logits: Value
    dst: Value
    layer: int
    job: int
    used: int
    bias: Tensor | None = None


Op = (
    Embed
    | RopeTable
    | RmsNorm
    | Add
    | Scale
    | Cap
    | Activate
    | Concatenate
    | Slice
    | MixStreams
    | AddToStreams
    | GateByKey
    | MixBlocks
    | Blend
    | Linear
    | HeadLinear
    | QkNorm
    | ClipHeads
    | DistanceBias
    | Attention
    | StoreKv
    | PoolKey
    | Index
    | Gate
    | Convolve
    | DeltaRule
    | Recall
    | Remember
    | Route
    | Experts
    | CombineExperts
    | GatherRows
    | Send
    | Receive
    | AwaitHost
    | Deal
    | Foresee
)


@dataclass(frozen=True, slots=True)
class Group:
    """Consecutive ops whose matrices the planner treats as one.

    The kinds are "attention" (recurrent layers too), "ffn", "experts", "head", and "mtp" for what
    a draft head does in every pass.
    """

    kind: str
    layer: int | None
    ops: range


@dataclass(frozen=True)
class Program:
    ops: tuple[Op, ...]
    groups: tuple[Group, ...]
    states: tuple[KvState, ...]
    logits: Value
    recurrents: tuple[RecurrentState, ...] = ()
    draft: "Program | None" = None
    """Guesses at the next tokens on this program's executor: a draft head, or the model's own
    resident part. It has these states and these logits, and otherwise values of its own."""
    hidden: Value | None = None
    """What a draft head is to read, if that is not the normed input of the output matrix."""

    @cached_property
    def every_op(self) -> tuple[Op, ...]:
        """What an executor must be able to run."""
        return self.ops + self.draft.ops if self.draft else self.ops

    @cached_property
    def experts(self) -> list[Experts]:
        """By layer, so the draft's come last."""
        return [op for op in self.every_op if isinstance(op, Experts)]

    @property
    def table(self) -> Tensor:
        return self.tables[0]

    @cached_property
    def tables(self) -> list[Tensor]:
        """The model's embedding table, then any `NgramTable`, and a draft head's own."""
        return list(dict.fromkeys(op.table for op in self.every_op if isinstance(op, Embed)))

    @cached_property
    def vectors(self) -> list[Tensor]:
        return list(dict.fromkeys(vector for op in self.every_op for vector in vectors(op)))


def pointer_table(layer: int) -> str:
    """The name under which `Executor.bind` is given the table of an `Experts` op."""
    return f"experts of {layer}"


def ram_table(layer: int) -> str:
    """Likewise for the experts in RAM. The entry of one that is not there means nothing."""
    return f"experts of {layer} in RAM"


def passing_slots(layer: int) -> str:
    return f"slots for experts of {layer}"


def foreseen_places(layer: int) -> str:
    """Neighbouring layers' are in use at once."""
    return f"foreseen places {layer % 2}"


def choice_log(layer: int) -> str:
    """If this is given, a GPU's `Route` also writes its choices there, as int32, for the host."""
    return f"choices of {layer}"


AT_HAND, FOR_CPU = "experts at hand", "experts for the CPU"


def operands(op: Op) -> dict[str, object]:
    return {name: getattr(op, name) for name in op.__slots__}


def inputs(op: Op) -> tuple[Value, ...]:
    return tuple(v for name, v in operands(op).items() if isinstance(v, Value) and name != "dst")


def with_values(op: Op, names: Mapping[Value, Value]) -> Op:
    """The op with some of its values renamed."""
    values = ((name, each) for name, each in operands(op).items() if isinstance(each, Value))
    renamed: dict[str, Any] = {name: names[value] for name, value in values if value in names}
    return replace(op, **renamed) if renamed else op


def matrices(op: Op) -> tuple[Tensor, ...]:
    """The op's large weights, which may live in any tier. Experts have a cache of their own."""
    if isinstance(op, HeadLinear):
        return (op.weight,)
    return op.weights if isinstance(op, Linear) else ()


def vectors(op: Op) -> tuple[Tensor, ...]:
    """The op's small float weights, which are always resident."""
    held: tuple[Tensor | Norm | None, ...] = ()
    match op:
        case Linear():
            held = (op.norm, *op.biases, *op.multipliers)
        case RmsNorm():
            held = (op.norm,)
        case RopeTable():
            held = (op.rope.factors,)
        case QkNorm():
            held = (op.query_norm, op.key_norm)
        case MixBlocks():
            held = (op.queries,)
        case ClipHeads():
            held = (op.gains,)
        case DistanceBias():
            held = (op.gains, op.table)
        case Attention():
            held = (op.sinks,)
        case Convolve() | Scale():
            held = (op.weight,)
        case DeltaRule():
            held = (op.decay, op.decay_bias, op.norm)
        case Route():
            held = (op.bias,)
        case Experts():
            held = (op.norm, *(each for s in op.stacks for each in (s.bias, s.multiplier)))
    return tuple(each.weight if isinstance(each, Norm) else each for each in held if each)
