"""Picks the kernel of a HeadLinear op, and sizes its launch."""

from ntransformer.devices.cuda.gpu import STRUCTS, Kernel, Launch
from ntransformer.devices.cuda.tilings import TABLE_WORDS
from ntransformer.program.ops import HeadLinear

MANY_TOKENS = 64
"""From here on the tensor cores are quicker, and still have blocks for much of a card."""


def kernels(op: HeadLinear) -> tuple[Kernel, Kernel]:
    defines = (("TYPE", op.weight.type.name), ("IS_FLOAT", int(op.weight.type.is_float)))
    return Kernel("head_linear", defines), Kernel("head_matmul", defines)


def launch(op: HeadLinear, tokens: int, arguments: bytes) -> Launch:
    (heads, outputs, columns), (few, many), sizes = op.weight.shape, kernels(op), STRUCTS.constants
    table = 4 * TABLE_WORDS.get(op.weight.type, 0)
    if tokens >= MANY_TOKENS and op.passed % 4 == 0:
        rows, each = sizes["HEAD_MATMUL_ROWS"], sizes["HEAD_MATMUL_TOKENS"]
        return Launch(
            many, (-(-outputs // rows), heads, -(-tokens // each)), rows, table, arguments
        )
    rows, each = sizes["HEAD_ROWS"], sizes["HEAD_TOKENS"]
    shared = 4 * (columns // 32) * sizes["HEAD_UNIT_FLOATS"] + table
    return Launch(
        few, (-(-outputs // rows), heads, -(-tokens // each)), 4 * rows, shared, arguments
    )
