"""Finds a model's tensors by the names that GGUF gives them."""

from ntransformer.errors import ModelError
from ntransformer.formats.quant import SUPPORTED
from ntransformer.formats.tensor import Tensor
from ntransformer.models.settings import Settings
from ntransformer.models.spec import Spec
from ntransformer.program.ops import Activation, Norm
from ntransformer.program.tracer import Node, Tracer

COLUMN_MULTIPLE = 32
"""The kernels take a matrix row 32 values at a time, whatever its type."""


class Scope:
    """The tensors of one layer, or with no `layer` those outside the layers."""

    def __init__(
        self, tracer: Tracer, settings: Settings, spec: Spec, layer: int | None = None
    ) -> None:
        self.tracer = tracer
        self.settings = settings
        self.spec = spec
        self.prefix = "" if layer is None else f"blk.{layer}."

    def has(self, name: str) -> bool:
        return self.tracer.has(f"{self.prefix}{name}.weight")

    def vector(self, name: str, *shape: int) -> Tensor:
        """Unlike the others, this takes the name with its ending."""
        return self.tracer.vector(self.prefix + name, *shape)

    def bias(self, name: str, *shape: int) -> Tensor | None:
        present = self.tracer.has(f"{self.prefix}{name}.bias")
        return self.vector(f"{name}.bias", *shape) if present else None

    def matrix(self, name: str, *shape: int | None) -> Tensor:
        matrix = self.tracer.tensor(f"{self.prefix}{name}.weight", *shape)
        self.settings.require(matrix.type in SUPPORTED, f"{matrix.name} as {matrix.type.name}")
        if matrix.columns % COLUMN_MULTIPLE:
            raise ModelError(
                f"Tensor {matrix.name} has {matrix.columns} columns; only multiples of "
                f"{COLUMN_MULTIPLE} are supported."
            )
        return matrix

    def rms(self, name: str, size: int, epsilon: float | None = None) -> Norm:
        return Norm(self.vector(f"{name}.weight", size), epsilon or self.spec.norm_epsilon)

    def norm(self, x: Node, name: str, epsilon: float | None = None) -> Node:
        return self.tracer.norm(x, self.rms(name, x.width, epsilon))

    def project(self, x: Node, **rows: int) -> Node:
        """Multiplies by each named matrix, of that many rows, and adds its bias if it has one."""
        weights = [self.matrix(name, count, x.width) for name, count in rows.items()]
        biases = tuple(self.bias(name, count) for name, count in rows.items())
        return self.tracer.linear(x, *weights, biases=biases)

    def gated_ffn(self, x: Node, activation: Activation, suffix: str = "") -> Node:
        gate = self.matrix(f"ffn_gate{suffix}", None, x.width)
        up = self.matrix(f"ffn_up{suffix}", gate.rows, x.width)
        hidden = self.tracer.activate(self.tracer.linear(x, gate, up), activation)
        return self.project(hidden, **{f"ffn_down{suffix}": x.width})
