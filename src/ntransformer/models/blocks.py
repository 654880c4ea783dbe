"""The parts that families share, under the tensor names that GGUF gives them."""

from collections.abc import Iterator
from dataclasses import replace

from ntransformer.errors import ModelError
from ntransformer.formats.tensor import Tensor
from ntransformer.models.spec import Spec
from ntransformer.program.ops import KvState, Norm, Rope
from ntransformer.program.tracer import Node, Tracer

COLUMN_MULTIPLE = 32
"""The kernels take a matrix row 32 values at a time, whatever its type."""


class _Scope:
    def __init__(self, tracer: Tracer, spec: Spec, prefix: str = "") -> None:
        self._tracer = tracer
        self._spec = spec
        self._prefix = prefix

    def norm(self, x: Node, name: str) -> Node:
        weight = self._tracer.vector(f"{self._prefix}{name}.weight", x.width)
        return replace(x, norm=Norm(weight, self._spec.norm_epsilon))

    def _matrix(self, name: str, rows: int | None, columns: int) -> Tensor:
        matrix = self._tracer.tensor(f"{self._prefix}{name}.weight", rows, columns)
        if columns % COLUMN_MULTIPLE:
            raise ModelError(
                f"Tensor {matrix.name} has {columns} columns; only multiples of "
                f"{COLUMN_MULTIPLE} are supported."
            )
        return matrix


class Block(_Scope):
    """One layer."""

    def __init__(self, tracer: Tracer, spec: Spec, layer: int) -> None:
        super().__init__(tracer, spec, f"blk.{layer}.")
        self._layer = layer

    def attention(self, x: Node, rope: Rope) -> Node:
        spec, tracer = self._spec, self._tracer
        qkv = tracer.linear(
            x,
            self._matrix("attn_q", spec.heads * spec.head_size, x.width),
            self._matrix("attn_k", spec.kv_heads * spec.head_size, x.width),
            self._matrix("attn_v", spec.kv_heads * spec.head_size, x.width),
        )
        kv = KvState(spec.kv_heads, spec.head_size)
        mixed = tracer.attend(qkv, spec.heads, kv, rope, spec.head_size**-0.5)
        out = tracer.linear(mixed, self._matrix("attn_output", x.width, mixed.width))
        tracer.end_group("attention", self._layer)
        return out

    def gated_ffn(self, x: Node) -> Node:
        gate = self._matrix("ffn_gate", None, x.width)
        up = self._matrix("ffn_up", gate.rows, x.width)
        hidden = self._tracer.linear(x, gate, up, gated=True)
        out = self._tracer.linear(hidden, self._matrix("ffn_down", x.width, hidden.width))
        self._tracer.end_group("ffn", self._layer)
        return out


class Net(_Scope):
    """The model around its layers."""

    def embed(self) -> Node:
        return self._tracer.embed(self._table())

    def rope(self) -> Rope:
        spec, name = self._spec, "rope_freqs.weight"
        factors = self._tracer.vector(name, spec.rope_dims // 2) if self._tracer.has(name) else None
        return Rope(spec.rope_dims, spec.rope_base, spec.rope_scale, factors)

    def blocks(self) -> Iterator[Block]:
        return (Block(self._tracer, self._spec, layer) for layer in range(self._spec.layers))

    def head(self, x: Node) -> Node:
        """With no `output` tensor, the embedding table is the head."""
        weight = self._table()
        if self._tracer.has("output.weight"):
            weight = self._matrix("output", weight.rows, x.width)
        logits = self._tracer.linear(self._tracer.pick(x), weight)
        self._tracer.end_group("head", None)
        return logits

    def _table(self) -> Tensor:
        return self._matrix("token_embd", None, self._spec.width)
