"""Attention over the depth: a sublayer reads a mix of what earlier blocks of layers have made."""

from dataclasses import dataclass, replace

from ntransformer.formats.tensor import Tensor
from ntransformer.models.scope import Scope
from ntransformer.program.tracer import Node

MAX_BLOCKS = 15
EPSILON = 1e-6


@dataclass(frozen=True, slots=True)
class Depth:
    stream: Node
    """The sum so far, in the block under way."""
    blocks: Node | None = None
    """The finished ones, normed and side by side."""

    def mix(self, queries: Tensor, row: int = 0) -> Node:
        return self.stream.tracer.mix_blocks(self.stream, self.blocks, queries, row, EPSILON)

    def plus(self, branch: Node) -> "Depth":
        return replace(self, stream=self.stream + branch)

    def with_new_block(self, stream: Node) -> "Depth":
        tracer = stream.tracer
        finished = tracer.plain_norm(self.stream, EPSILON)
        return Depth(stream, tracer.concatenate(self.blocks, finished) if self.blocks else finished)

    def since(self, start: "Depth") -> "Depth":
        """Without what that had, its stream included."""
        assert self.blocks is not None
        known = start.stream.width + (start.blocks.width if start.blocks else 0)
        rest = self.blocks.width - known
        later = self.stream.tracer.slice(self.blocks, known, rest) if rest > 0 else None
        return Depth(self.stream, later)


def with_message(block: Scope, x: Node, message: Node, name: str) -> Node:
    """Low-rank gates decide how much of x to forget, and how much of the message to add."""
    tracer, rank = block.tracer, block.settings.count("loop.gate_rank")
    both = tracer.concatenate(x, message)
    low = block.project(tracer.plain_norm(both, EPSILON, groups=2), **{f"{name}_down": rank})
    gates = block.project(low, **{f"{name}_gain": x.width, f"{name}_forget": x.width})
    return tracer.blend(both, gates)
