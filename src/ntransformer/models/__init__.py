"""Model families: each is a short function over shared blocks, traced once."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

from ntransformer.errors import ModelError
from ntransformer.formats.tensor import Tensor
from ntransformer.models.blocks import Net
from ntransformer.models.llama import llama
from ntransformer.models.spec import Spec, read_spec
from ntransformer.program.ops import Program
from ntransformer.program.tracer import Node, Tracer

FAMILIES: Mapping[str, Callable[[Net], Node]] = MappingProxyType({"llama": llama})


def trace(metadata: Mapping[str, object], tensors: Mapping[str, Tensor]) -> tuple[Spec, Program]:
    architecture = str(metadata.get("general.architecture", "(none given)"))
    if architecture not in FAMILIES:
        raise ModelError(
            f"The model's architecture is {architecture!r:.60}; "
            f"supported: {', '.join(sorted(FAMILIES))}."
        )
    spec = read_spec(metadata, architecture)
    tracer = Tracer(tensors)
    return spec, tracer.finish(FAMILIES[architecture](Net(tracer, spec)))
