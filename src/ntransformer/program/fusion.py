"""Folds plain ops into their neighbours, where a kernel does them on its way."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import replace

from ntransformer.program.ops import (
    Activate,
    Add,
    CombineExperts,
    Convolve,
    Embed,
    Experts,
    GatherRows,
    Linear,
    Norm,
    Op,
    Program,
    RmsNorm,
    Route,
    Scale,
    Value,
    inputs,
    with_values,
)


def fuse(program: Program) -> Program:
    """The same function, with the same groups, in fewer ops."""
    graph = _Graph(program)
    for index in range(len(program.ops)):
        match op := graph.ops[index]:
            case RmsNorm(norm=Norm() as norm, groups=1) if graph.can_norm(op.dst):
                del graph.ops[index]
                graph.norm_readers(op.dst, op.src, norm)
            case Activate() | Scale() | Add():
                graph.fold_into_writer(index, op)
    kept = list(graph.ops)
    groups = tuple(
        replace(g, ops=range(bisect_left(kept, g.ops.start), bisect_left(kept, g.ops.stop)))
        for g in program.groups
    )
    return replace(program, ops=tuple(graph.ops.values()), groups=groups)


class _Graph:
    """Ops by their index before fusing."""

    def __init__(self, program: Program) -> None:
        self.ops = dict(enumerate(program.ops))
        self._logits = program.logits
        self._writer = {op.dst: index for index, op in self.ops.items()}
        self._readers: defaultdict[Value, list[int]] = defaultdict(list)
        for index, op in self.ops.items():
            for value in inputs(op):
                self._readers[value].append(index)

    def can_norm(self, value: Value) -> bool:
        """Whether all who read the normed value could as well read it before the norm."""

        def can(op: Op) -> bool:
            match op:
                case Linear() | Experts():
                    return op.norm is None and op.src == value and inputs(op).count(value) == 1
                case Route():
                    return op.logits != value
                case GatherRows():
                    return self.can_norm(op.dst)
            return False

        readers = [self.ops[index] for index in self._readers[value]]
        return value != self._logits and bool(readers) and all(map(can, readers))

    def norm_readers(self, normed: Value, raw: Value, norm: Norm) -> None:
        for index in self._readers.pop(normed):
            op = with_values(self.ops[index], {normed: raw})
            if isinstance(op, GatherRows):
                self.norm_readers(op.dst, op.dst, norm)
            self.ops[index] = replace(op, norm=norm) if isinstance(op, Linear | Experts) else op
            self._readers[raw].append(index)

    def fold_into_writer(self, index: int, op: Activate | Scale | Add) -> None:
        value = op.branch if isinstance(op, Add) else op.src
        at = self._writer.get(value)
        if at is None or self._readers[value] != [index] or value == self._logits:
            return
        if isinstance(op, Add) and self._writer.get(op.src, -1) > at:
            return
        if (folded := _folded(self.ops[at], op)) is not None:
            del self.ops[index]
            self.ops[at], self._writer[op.dst] = replace(folded, dst=op.dst), at
            if isinstance(op, Add):
                self._readers[op.src] = [at if i == index else i for i in self._readers[op.src]]


def _folded(writer: Op, op: Activate | Scale | Add) -> Op | None:
    match op, writer:
        case Activate(), Linear(
            weights=(gate, up), activation=None, residual=None, biases=(), scale=1
        ) if gate.rows == up.rows:
            return replace(writer, activation=op.activation)
        case Scale(weight=None), (
            Embed() | Linear(activation=None, residual=None) | CombineExperts(residual=None)
        ):
            return replace(writer, scale=writer.scale * op.factor)
        case Add(), (Linear(activation=None, residual=None) | CombineExperts(residual=None)):
            return replace(writer, residual=op.src)
        case Add(), Convolve(residual=None) if writer.gain:
            return replace(writer, residual=op.src)
    return None
