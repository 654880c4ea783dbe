"""Traces a model's function into a `Program`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ntransformer.errors import ModelError
from ntransformer.formats.quant import F32
from ntransformer.formats.tensor import Tensor
from ntransformer.program.ops import (
    Angles,
    Attention,
    Convolve,
    DeltaRule,
    Embed,
    Experts,
    Gate,
    Group,
    Heads,
    KvState,
    Linear,
    Mix,
    Norm,
    Op,
    Pick,
    Program,
    Rope,
    Route,
    Stack,
    Value,
)


@dataclass(frozen=True, slots=True)
class Node:
    """What a model's function passes around. A norm waits here for the matmul that applies it."""

    tracer: "Tracer"
    value: Value
    norm: Norm | None = None

    @property
    def width(self) -> int:
        return self.value.width

    def __add__(self, branch: "Node") -> "Node":
        return self.tracer.add(self, branch)

    def __mul__(self, factor: float) -> "Node":
        return self.tracer.scale(self, factor)


class Tracer:
    """Records ops, and checks each tensor against the shape that its use implies."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._unused = set(tensors)
        self._ops: list[Op] = []
        self._groups: list[Group] = []
        self._states: list[KvState] = []
        self._recurrents: list[int] = []
        self._angles: dict[Rope, Value] = {}
        self._routes: dict[Value, int] = {}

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

    def embed(self, table: Tensor) -> Node:
        return self._emit(Embed(table, self._value(table.columns)))

    def linear(
        self, x: Node, *weights: Tensor, gated: bool = False, biases: tuple[Tensor | None, ...] = ()
    ) -> Node:
        width = weights[0].rows if gated else sum(weight.rows for weight in weights)
        dst = self._value(width, x.value.per_output)
        biases = biases if any(biases) else ()
        return self._emit(Linear(x.value, weights, dst, x.norm, gated, biases=biases))

    def heads(
        self,
        qkv: Node,
        heads: int,
        kv: KvState,
        halves: int,
        norms: tuple[Norm | None, Norm | None],
        gated: bool,
    ) -> Node:
        """Emits nothing if `qkv` is fit for attention as it is."""
        if not (halves or any(norms) or gated):
            return qkv
        dst = self._value((heads + 2 * kv.heads) * kv.head_size)
        return self._emit(Heads(qkv.value, dst, heads, kv, halves, *norms, gated))

    def attend(
        self, qkv: Node, heads: int, kv: KvState, rope: Rope, scale: float, sinks: Tensor | None
    ) -> Node:
        if rope not in self._angles:
            self._angles[rope] = self._emit(Angles(rope, self._value(rope.dims))).value
        self._states.append(kv)
        dst, state = self._value(heads * kv.head_size), len(self._states) - 1
        angles = self._angles[rope]
        return self._emit(Attention(qkv.value, angles, dst, heads, kv, state, scale, sinks))

    def gate(self, x: Node, gates: Node, head_size: int) -> Node:
        return self._emit(Gate(x.value, gates.value, self._value(x.width), head_size))

    def convolve(self, x: Node, weight: Tensor) -> Node:
        state = self._recurrent(weight.rows * (weight.columns - 1))
        return self._emit(Convolve(x.value, weight, self._value(weight.rows), state))

    def delta_rule(
        self, qkv: Node, gates: Node, key_heads: int, decay: Tensor, decay_bias: Tensor, norm: Norm
    ) -> Node:
        heads, size = decay.columns, norm.weight.columns
        dst, state = self._value(heads * size), self._recurrent(heads * size * size)
        return self._emit(
            DeltaRule(qkv.value, gates.value, dst, key_heads, heads, decay, decay_bias, norm, state)
        )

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
    ) -> Node:
        dst = self._value(2 * used)
        layer = self._routes.setdefault(dst, len(self._routes))
        return self._emit(
            Route(logits.value, x.value, dst, layer, sigmoid, bias, normalized, scale)
        )

    def experts(
        self, x: Node, choices: Node, gate: Stack, up: Stack, down: Stack, limit: float | None
    ) -> Node:
        dst, layer = self._value(choices.width // 2 * x.width), self._routes[choices.value]
        return self._emit(
            Experts(x.value, choices.value, dst, gate, up, down, layer, x.norm, limit)
        )

    def mix(self, results: Node, choices: Node, shared: Node | None, gate: Node | None) -> Node:
        dst, layer = self._value(results.width // (choices.width // 2)), self._routes[choices.value]
        extras = (shared.value if shared else None, gate.value if gate else None)
        return self._emit(Mix(results.value, choices.value, dst, layer, *extras))

    def pick(self, x: Node) -> Node:
        picked = self._emit(Pick(x.value, self._value(x.width, per_output=True)))
        return replace(picked, norm=x.norm)

    def add(self, x: Node, branch: Node) -> Node:
        """Folds the sum into the op that has just made `branch`."""
        last = self._maker(branch)
        if isinstance(last, Embed) or x.norm or x.width != branch.width:
            raise TypeError("a sum needs an un-normed value and a branch of its width")
        self._ops[-1] = replace(last, residual=x.value)
        return branch

    def scale(self, x: Node, factor: float) -> Node:
        """Folds the factor into the op that has just made `x`."""
        last = self._maker(x)
        self._ops[-1] = replace(last, scale=last.scale * factor)
        return x

    def end_group(self, kind: str, layer: int | None) -> None:
        """Makes a group of the ops since the last one ended."""
        first = self._groups[-1].ops.stop if self._groups else 0
        self._groups.append(Group(kind, layer, range(first, len(self._ops))))

    def finish(self, logits: Node) -> Program:
        """A tensor left unused means a feature we would silently skip, so it is an error."""
        if self._unused:
            names = sorted(self._unused)
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise ModelError(
                f"The model holds tensors that its architecture does not use here "
                f"({', '.join(names[:3])}{more}), so this variant is not supported."
            )
        ops, groups, states = tuple(self._ops), tuple(self._groups), tuple(self._states)
        return Program(ops, groups, states, logits.value, tuple(self._recurrents))

    def _maker(self, x: Node) -> Embed | Linear | Mix:
        last = self._ops[-1]
        if last.dst == x.value and not x.norm:
            match last:
                case Embed() | Linear(gated=False, residual=None) | Mix(residual=None):
                    return last
        raise TypeError("only the latest embedding, plain matmul or mix can be scaled or added")

    def _recurrent(self, values: int) -> int:
        self._recurrents.append(values)
        return len(self._recurrents) - 1

    def _value(self, width: int, per_output: bool = False) -> Value:
        return Value(len(self._ops), width, per_output)

    def _emit(self, op: Op) -> Node:
        self._ops.append(op)
        return Node(self, op.dst)
