"""Traces a model's function into a `Program`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ntransformer.errors import ModelError, UnsupportedError
from ntransformer.formats.quant import F32
from ntransformer.formats.tensor import Tensor
from ntransformer.program.fusion import fuse
from ntransformer.program.ops import (
    Activate,
    Activation,
    Add,
    AddToStreams,
    Attention,
    Blend,
    Cap,
    ClipHeads,
    CombineExperts,
    Concatenate,
    Convolve,
    DeltaRule,
    DistanceBias,
    Embed,
    Experts,
    Gate,
    GateByKey,
    GatherRows,
    Group,
    HeadLinear,
    Index,
    Linear,
    MixBlocks,
    MixStreams,
    Norm,
    Op,
    PoolKey,
    Program,
    QkNorm,
    Recall,
    Remember,
    RmsNorm,
    Rope,
    RopeTable,
    Route,
    Scale,
    Slice,
    Stack,
    StoreKv,
    Value,
)
from ntransformer.program.states import DeltaState, History, KvState, RecurrentState

MOST_NAMED = 6


@dataclass(frozen=True, slots=True)
class Node:
    """What a model's function passes around."""

    tracer: "Tracer"
    value: Value

    @property
    def width(self) -> int:
        return self.value.width

    def __add__(self, branch: "Node") -> "Node":
        return self.tracer.add(self, branch)

    def __mul__(self, factor: float) -> "Node":
        return self.tracer.scale(self, factor)


class Tracer:
    """Records ops, and checks each tensor against the shape that its use implies."""

    def __init__(self, tensors: Mapping[str, Tensor], after: Program | None = None) -> None:
        """States and routers are numbered on from those of `after`."""
        self._tensors = tensors
        self._unused = set(tensors)
        self._ops: list[Op] = []
        self._groups: list[Group] = []
        self._states: list[KvState] = list(after.states) if after else []
        self._recurrents: list[RecurrentState] = list(after.recurrents) if after else []
        self._first_route = len(after.experts) if after else 0
        self._angles: dict[Rope, Value] = {}
        self._routes: dict[Value, int] = {}
        self._first_runs: dict[Stack, int] = {}
        self._hidden: Value | None = None

    def has(self, name: str) -> bool:
        return name in self._tensors

    def ignore(self, prefix: str) -> None:
        """For tensors that are known to have no part in the next token's logits."""
        self._unused -= {name for name in self._unused if name.startswith(prefix)}

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        """The file's tensor of that name. None in `shape` accepts any size."""
        found = self._tensors.get(name)
        if found is None:
            raise ModelError(f"The model has no tensor {name}. Download or convert it again.")
        if len(found.shape) != len(shape) or any(
            size < 1 or wanted not in (None, size)
            for wanted, size in zip(shape, found.shape, strict=True)
        ):
            expected = " x ".join("any" if size is None else str(size) for size in shape)
            raise ModelError(
                f"Tensor {name} is {' x '.join(map(str, found.shape))}, but the model's settings "
                f"imply {expected}. Download or convert it again."
            )
        self._unused.discard(name)
        return found

    def row(self, name: str, columns: int) -> Tensor:
        """A matrix of one row, which files may also store as a vector."""
        is_flat = self.has(name) and len(self._tensors[name].shape) == 1
        found = self.tensor(name, columns) if is_flat else self.tensor(name, 1, columns)
        return replace(found, shape=(1, columns))

    def vector(self, name: str, *shape: int) -> Tensor:
        found = self.tensor(name, *shape)
        if found.type != F32:
            raise ModelError(
                f"Tensor {name} is {found.type.name}, but must be F32. Convert the model again."
            )
        return found

    def vectors(self, name: str, count: int, size: int) -> Tensor:
        """Files may store a single one without the first dimension."""
        is_flat = count == 1 and self.has(name) and len(self._tensors[name].shape) == 1
        found = self.vector(name, size) if is_flat else self.vector(name, count, size)
        return replace(found, shape=(count, size))

    def multiplier(self, matrix: Tensor, count: int) -> Tensor | None:
        """What NVFP4 files keep beside a matrix. `Embed` has none, so a tied head takes none."""
        name = matrix.name.removesuffix("weight")
        self._unused.discard(f"{name}input_scale")  # For those who round activations to 4 bits.
        found = self._tensors.get(f"{name}scale")
        if found is None or found.shape != (count,) or name == "token_embd.":
            return None
        return self.vector(found.name, count)

    def embed(self, table: Tensor) -> Node:
        return self._emit(Embed(table, self._value(table.columns)))

    def norm(self, x: Node, norm: Norm, groups: int = 1) -> Node:
        return self._emit(RmsNorm(x.value, self._like(x, x.width), norm, groups=groups))

    def plain_norm(self, x: Node, epsilon: float, groups: int = 1) -> Node:
        return self._emit(RmsNorm(x.value, self._like(x, x.width), None, epsilon, groups))

    def linear(self, x: Node, *weights: Tensor, biases: tuple[Tensor | None, ...] = ()) -> Node:
        dst = self._like(x, sum(weight.rows for weight in weights))
        op = Linear(x.value, weights, dst, biases=biases if any(biases) else ())
        multipliers = tuple(self.multiplier(weight, 1) for weight in weights)
        return self._emit(replace(op, multipliers=multipliers) if any(multipliers) else op)

    def head_linear(self, x: Node, weight: Tensor) -> Node:
        width = x.width + weight.rows - weight.shape[0] * weight.columns
        return self._emit(HeadLinear(x.value, weight, self._value(width)))

    def activate(self, x: Node, activation: Activation) -> Node:
        return self._emit(Activate(x.value, self._like(x, x.width // 2), activation))

    def concatenate(self, left: Node, right: Node) -> Node:
        dst = self._like(left, left.width + right.width)
        return self._emit(Concatenate(left.value, right.value, dst))

    def slice(self, x: Node, first: int, width: int) -> Node:
        return self._emit(Slice(x.value, self._like(x, width), first))

    def silu(self, x: Node, width: int) -> Node:
        """Of its first columns."""
        return self._emit(Slice(x.value, self._like(x, width), 0, activated=True))

    def mix_streams(self, streams: Node, gates: Node, count: int) -> Node:
        dst = self._like(streams, streams.width // count)
        return self._emit(MixStreams(streams.value, gates.value, dst))

    def add_to_streams(self, streams: Node, branch: Node, gates: Node) -> Node:
        """The sum joins the group that made the branch."""
        dst = self._value(streams.width)
        total = self._emit(AddToStreams(streams.value, branch.value, gates.value, dst))
        self._extend_last_group()
        return total

    def gate_by_key(self, x: Node, keys: Node, queries: Node) -> Node:
        return self._emit(GateByKey(x.value, keys.value, queries.value, self._value(keys.width)))

    def mix_blocks(
        self, x: Node, blocks: Node | None, queries: Tensor, row: int, epsilon: float
    ) -> Node:
        earlier = blocks.value if blocks else None
        return self._emit(MixBlocks(x.value, earlier, queries, self._value(x.width), row, epsilon))

    def blend(self, both: Node, gates: Node) -> Node:
        return self._emit(Blend(both.value, gates.value, self._value(both.width // 2)))

    def clip_heads(
        self,
        parts: tuple[Node, Node, Node],
        gains: Tensor,
        limit: float,
        epsilon: float,
        temperature: tuple[float, int],
    ) -> Node:
        """The `parts` are the queries, the keys and the values."""
        queries, keys, values = (part.value for part in parts)
        dst = self._value(gains.rows * gains.columns + 2 * keys.width)
        op = ClipHeads(queries, keys, values, gains, dst, limit, epsilon, *temperature)
        return self._emit(op)

    def distance_bias(
        self, x: Node, gains: Tensor, table: Tensor, limit: float, temperature: tuple[float, int]
    ) -> Node:
        dst = self._value(gains.rows * (table.rows + 1))
        return self._emit(DistanceBias(x.value, gains, table, dst, limit, *temperature))

    def qk_norm(
        self,
        qkv: Node,
        heads: int,
        kv: KvState,
        halves: int,
        norms: tuple[Norm | None, Norm | None],
        gated: bool,
        value_epsilon: float = 0.0,
    ) -> Node:
        """Emits nothing if `qkv` is fit for attention as it is."""
        if not (halves or any(norms) or gated):
            return qkv
        only_queries = qkv.width == heads * kv.head_size
        dst = self._value(qkv.width if only_queries else (heads + 2 * kv.heads) * kv.head_size)
        return self._emit(QkNorm(qkv.value, dst, heads, kv, halves, *norms, gated, value_epsilon))

    def attend(
        self,
        qkv: Node,
        heads: int,
        kv: KvState,
        rope: Rope,
        scale: float,
        sinks: Tensor | None,
        temperature: tuple[float, int] = (0.0, 1),
        chosen: Node | None = None,
        *,
        state: int | None = None,
        bias: Node | None = None,
    ) -> Node:
        """`temperature` is `Attention`'s growth and period. A `state` is an earlier layer's."""
        angles, state = self._turning(rope), self._paged(kv) if state is None else state
        dst = self._value(heads * kv.value_size)
        op = Attention(qkv.value, angles, dst, heads, kv, state, scale, sinks, *temperature)
        op = replace(op, chosen=chosen.value if chosen else None, bias=bias.value if bias else None)
        return self._emit(op)

    def pool_key(self, x: Node, size: int, block: int) -> Node:
        state = self._recurrent(History(size, block - 1))
        return self._emit(PoolKey(x.value, self._value(x.width), size, block, state))

    def index(
        self, qkv: Node, heads: int, kv: KvState, rope: Rope, block: int, budget: int
    ) -> Node:
        """A block's key turns as if it stood at the block's first position."""
        behind, state = self._turning(replace(rope, shift=1 - block)), self._paged(kv)
        self._emit(StoreKv(qkv.value, behind, self._value(0), heads, kv, state))
        angles = self._turning(rope)
        dst = self._value(budget + block)
        return self._emit(Index(qkv.value, angles, dst, heads, kv, state, block))

    def gate(self, x: Node, gates: Node, head_size: int) -> Node:
        return self._emit(Gate(x.value, gates.value, self._value(x.width), head_size))

    def convolve(
        self, x: Node, weight: Tensor, dilation: int = 1, gain: float = 0.0, heads: int = 0
    ) -> Node:
        state = self._recurrent(History(weight.rows, (weight.columns - 1) * dilation))
        dst = self._value(weight.rows)
        return self._emit(Convolve(x.value, weight, dst, state, dilation, gain, heads))

    def delta_rule(
        self,
        qkv: Node,
        gates: Node,
        key_heads: int,
        decay: tuple[Tensor, Tensor],
        norm: Norm,
        *forms: bool,
    ) -> Node:
        """`decay` comes with its bias. The `forms` are the op's last fields."""
        heads = decay[0].columns
        size = qkv.width // (2 * key_heads + heads)
        dst, state = self._value(heads * size), self._recurrent(DeltaState(heads, size))
        values = qkv.value, gates.value, dst
        return self._emit(DeltaRule(*values, key_heads, heads, *decay, norm, state, *forms))

    def route(
        self,
        logits: Node,
        x: Node,
        used: int,
        *,
        sigmoid: bool,
        bias: Tensor | None,
        normalized: bool,
        scale: float,
        groups: tuple[int, int],
    ) -> Node:
        """`groups` is how many there are, and how many are used."""
        dst = self._value(2 * used)
        layer = self._routes.setdefault(dst, self._first_route + len(self._routes))
        return self._emit(
            Route(logits.value, x.value, dst, layer, sigmoid, bias, normalized, scale, *groups)
        )

    def experts(
        self, x: Node, choices: Node, gate: Stack, up: Stack, down: Stack, activation: Activation
    ) -> Node:
        dst, layer = self._value(choices.width // 2 * x.width), self._routes[choices.value]
        op = Experts(x.value, choices.value, dst, gate, up, down, layer, None, activation)
        first = self._first_runs.setdefault(down, layer)
        return self._emit(op if first == layer else replace(op, repeats=first))

    def combine(self, results: Node, choices: Node, shared: Node | None, gate: Node | None) -> Node:
        dst, layer = self._value(results.width // (choices.width // 2)), self._routes[choices.value]
        extras = (shared.value if shared else None, gate.value if gate else None)
        return self._emit(CombineExperts(results.value, choices.value, dst, layer, *extras))

    def recall(self, width: int) -> tuple[Node, int]:
        """With the number of its state, for `remember`."""
        state = self._recurrent(History(width, 1))
        return self._emit(Recall(None, self._value(width), state)), state

    def remember(self, x: Node, state: int) -> None:
        self._emit(Remember(x.value, self._value(0), state))

    def show_to_draft_head(self, x: Node) -> None:
        self._hidden = x.value

    def gather(self, x: Node) -> Node:
        if x.value.per_output:
            return x
        return self._emit(GatherRows(x.value, self._value(x.width, per_output=True)))

    def add(self, x: Node, branch: Node) -> Node:
        """The sum joins the group that made the branch, with any norm or scale between them."""
        if (x.width, x.value.per_output) != (branch.width, branch.value.per_output):
            raise TypeError("a sum needs two values of one shape")
        total = self._emit(Add(x.value, branch.value, self._like(x, x.width)))
        if self._groups:
            since = self._ops[self._groups[-1].ops.stop :]
            if all(isinstance(op, RmsNorm | Scale | Add) for op in since):
                self._extend_last_group()
        return total

    def scale(self, x: Node, factor: float, weight: Tensor | None = None) -> Node:
        return self._emit(Scale(x.value, self._like(x, x.width), factor, weight))

    def cap(self, x: Node, limit: float) -> Node:
        return self._emit(Cap(x.value, self._like(x, x.width), limit))

    def writer(self, x: Node) -> Op:
        return self._ops[x.value.id]

    def end_group(self, kind: str, layer: int | None) -> None:
        """Makes a group of the ops since the last one ended."""
        first = self._groups[-1].ops.stop if self._groups else 0
        self._groups.append(Group(kind, layer, range(first, len(self._ops))))

    def unused(self) -> str:
        """One tensor of each kind that is left, in words."""
        kinds = {
            name.split(".", 2)[-1] if name.startswith("blk.") else name: name
            for name in sorted(self._unused, reverse=True)
        }
        names = sorted(name[:60] for name in kinds.values())
        more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
        listed = ", ".join(names[:MOST_NAMED]) + more
        return f"tensors that its architecture does not use here ({listed})"

    def finish(self, logits: Node) -> Program:
        """A tensor left unused means a feature we would silently skip, so it is an error."""
        if self._unused:
            raise UnsupportedError([self.unused()])
        if self._groups:
            self._extend_last_group()
        ops, groups, states = tuple(self._ops), tuple(self._groups), tuple(self._states)
        recurrents = tuple(self._recurrents)
        return fuse(Program(ops, groups, states, logits.value, recurrents, hidden=self._hidden))

    def _extend_last_group(self) -> None:
        last = self._groups[-1]
        self._groups[-1] = replace(last, ops=range(last.ops.start, len(self._ops)))

    def _turning(self, rope: Rope) -> Value:
        if rope not in self._angles:
            self._angles[rope] = self._emit(RopeTable(rope, self._value(rope.dims))).value
        return self._angles[rope]

    def _paged(self, kv: KvState) -> int:
        self._states.append(kv)
        return len(self._states) - 1

    def _recurrent(self, state: RecurrentState) -> int:
        self._recurrents.append(state)
        return len(self._recurrents) - 1

    def _like(self, x: Node, width: int) -> Value:
        return self._value(width, x.value.per_output)

    def _value(self, width: int, per_output: bool = False) -> Value:
        return Value(len(self._ops), width, per_output)

    def _emit(self, op: Op) -> Node:
        self._ops.append(op)
        return Node(self, op.dst)
