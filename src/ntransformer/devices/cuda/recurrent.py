"""Divides the ops that walk along a sequence among the GPU's multiprocessors."""

from collections.abc import Iterator

from ntransformer.devices.cuda.gpu import STRUCTS, Kernel, Launch, Traits
from ntransformer.devices.cuda.step import Shape
from ntransformer.program.ops import DeltaRule

LONG_WALK = 32
"""A prompt's walks are divided if they have so many rows on average. No piece has fewer."""

MOST_SEGMENTS = 64


def segments(shape: Shape) -> int:
    """Of each chain, for an op that looks only a few rows back."""
    pieces = 0 if shape.decoding else shape.rows // (LONG_WALK * shape.walks)
    return max(1, min(MOST_SEGMENTS, pieces))


def delta_kernels(op: DeltaRule, traits: Traits) -> tuple[Kernel, Kernel, Kernel]:
    """For short walks, for long ones, and what follows that."""
    size = ("HEAD_SIZE", op.head_size)
    short, long = (Kernel("delta_rule", (size, ("SHARES", n))) for n in (1, _shares(op, traits)))
    return short, long, Kernel("delta_gate", (size,))


def delta_launches(
    op: DeltaRule, shape: Shape, arguments: bytes, traits: Traits
) -> Iterator[Launch]:
    (short, long, gate), tokens = delta_kernels(op, traits), STRUCTS.constants["DELTA_TOKENS"]
    threads, shared = tokens * op.head_size // 4, tokens * (5 * 4 * op.head_size + 16)
    if shape.decoding or shape.rows < LONG_WALK * shape.walks:
        yield Launch(short, (op.heads, shape.walks, 1), threads, shared, arguments)
        return
    blocks = op.heads * _shares(op, traits)
    shared = max(shared, traits.spreading(blocks * shape.walks))
    yield Launch(long, (blocks, shape.walks, 1), threads, shared, arguments)
    yield Launch(gate, (-(-shape.rows * op.heads // tokens), 1, 1), threads, 0, arguments)


def _shares(op: DeltaRule, traits: Traits) -> int:
    """Two blocks that take turns on a multiprocessor are no slower than one for both."""
    return 4 if 4 * op.heads <= traits.multiprocessors else 2
