"""What a step of a program reads and launches, wherever its weights lie."""

from collections import Counter
from dataclasses import dataclass, replace

from ntransformer.program.frames import FrameLayout
from ntransformer.program.ops import (
    Attention,
    Convolve,
    DeltaRule,
    Experts,
    Index,
    PoolKey,
    Program,
    Remember,
    matrices,
)
from ntransformer.program.states import KvState


@dataclass(frozen=True, slots=True)
class Attending:
    """Layers that read their KV alike."""

    kv: KvState
    layers: int
    token_bytes: int
    """In all of those layers."""
    queries: int
    """For each key of a row."""
    widened_bytes: int
    """As F16, which is how a GPU's tensor cores read them."""


@dataclass(frozen=True, slots=True)
class Work:
    """Of the program's own ops, without its draft's."""

    kernels: int
    matrix_bytes: int
    weights_per_byte: float
    """Of the matrices, not counting the weights that only outputs are multiplied by."""
    attending: tuple[Attending, ...]
    state_bytes: int
    """Of one sequence's recurrent states."""
    delta_rules: int
    expert_layers: range
    frames: FrameLayout

    @classmethod
    def of(cls, program: Program, kv_type: str) -> "Work":
        ops = program.ops
        kinds = Counter((_as_read(op), op.heads) for op in ops if isinstance(op, Attention | Index))
        written = (
            op.state for op in ops if isinstance(op, Convolve | DeltaRule | PoolKey | Remember)
        )
        layers = [op.layer for op in ops if isinstance(op, Experts)]
        nbytes = sum(matrix.nbytes for op in ops for matrix in matrices(op))
        by_row = (matrix for op in ops for matrix in matrices(op) if not op.dst.per_output)
        return cls(
            len(ops),
            nbytes,
            sum(matrix.rows * matrix.columns for matrix in by_row) / max(1, nbytes),
            tuple(
                Attending(
                    kv,
                    count,
                    count * kv.token_bytes(kv_type),
                    heads // kv.heads,
                    count * kv.token_bytes("f16"),
                )
                for (kv, heads), count in kinds.items()
            ),
            sum(4 * program.recurrents[state].values for state in written),
            sum(isinstance(op, DeltaRule) for op in ops),
            range(layers[0], layers[-1] + 1) if layers else range(0),
            FrameLayout.of(program, kv_type),
        )


def _as_read(op: Attention | Index) -> KvState:
    """A state that costs as much if it is read in the usual way."""
    if isinstance(op, Index):  # One key in each block.
        size = max(32, op.kv.head_size // op.block // 32 * 32)
        return replace(op.kv, head_size=size, latent=size)
    return replace(op.kv, window=op.chosen.width) if op.chosen else op.kv
