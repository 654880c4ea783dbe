"""Traces a model's function into a `Program`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ntransformer.errors import ModelError
from ntransformer.formats.quant import F32
from ntransformer.formats.tensor import Tensor
from ntransformer.program.ops import (
    Angles,
    Attention,
    Embed,
    Group,
    KvState,
    Linear,
    Norm,
    Op,
    Pick,
    Program,
    Rope,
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


class Tracer:
    """Records ops, and checks each tensor against the shape that its use implies."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._unused = set(tensors)
        self._ops: list[Op] = []
        self._groups: list[Group] = []
        self._states: list[KvState] = []
        self._angles: dict[Rope, Value] = {}

    def has(self, name: str) -> bool:
        return name in self._tensors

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

    def vector(self, name: str, size: int) -> Tensor:
        found = self.tensor(name, size)
        if found.type != F32:
            raise ModelError(
                f"Tensor {name} is {found.type.name}, but must be F32. Convert the model again."
            )
        return found

    def embed(self, table: Tensor) -> Node:
        return self._emit(Embed(table, self._value(table.columns)))

    def linear(self, x: Node, *weights: Tensor, gated: bool = False) -> Node:
        width = weights[0].rows if gated else sum(weight.rows for weight in weights)
        dst = self._value(width, x.value.per_output)
        return self._emit(Linear(x.value, weights, dst, x.norm, gated))

    def attend(self, qkv: Node, heads: int, kv: KvState, rope: Rope, scale: float) -> Node:
        if rope not in self._angles:
            self._angles[rope] = self._emit(Angles(rope, self._value(rope.dims))).value
        self._states.append(kv)
        dst = self._value(heads * kv.head_size)
        state = len(self._states) - 1
        return self._emit(Attention(qkv.value, self._angles[rope], dst, heads, kv, state, scale))

    def pick(self, x: Node) -> Node:
        picked = self._emit(Pick(x.value, self._value(x.width, per_output=True)))
        return replace(picked, norm=x.norm)

    def add(self, x: Node, branch: Node) -> Node:
        """Folds the sum into the matmul that has just made `branch`."""
        last = self._ops[-1]
        if not isinstance(last, Linear) or last.dst != branch.value or last.gated or last.residual:
            raise TypeError("only the output of the latest plain matmul can be added")
        if x.norm or branch.norm or x.width != branch.width:
            raise TypeError("a sum needs two un-normed values of one width")
        self._ops[-1] = replace(last, residual=x.value)
        return branch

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
        return Program(tuple(self._ops), tuple(self._groups), tuple(self._states), logits.value)

    def _value(self, width: int, per_output: bool = False) -> Value:
        return Value(len(self._ops), width, per_output)

    def _emit(self, op: Op) -> Node:
        self._ops.append(op)
        return Node(self, op.dst)
