"""Model families: each is a short function over shared blocks, traced once."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

from ntransformer.errors import ModelError
from ntransformer.formats.tensor import Tensor
from ntransformer.models.blocks import Net
from ntransformer.models.glm4moe import glm4moe
from ntransformer.models.gpt_oss import gpt_oss
from ntransformer.models.granite import granite
from ntransformer.models.llama import llama
from ntransformer.models.qwen2 import qwen2
from ntransformer.models.qwen3 import qwen3
from ntransformer.models.qwen35 import qwen35
from ntransformer.models.settings import Settings
from ntransformer.models.spec import Spec, read_spec
from ntransformer.program.ops import Program
from ntransformer.program.tracer import Node, Tracer

FAMILIES: Mapping[str, Callable[[Net], Node]] = MappingProxyType(
    {
        "llama": llama,
        "mistral3": llama,
        "qwen2": qwen2,
        "qwen3": qwen3,
        "qwen3moe": qwen3,
        "qwen35": qwen35,
        "qwen35moe": qwen35,
        "granite": granite,
        "granitemoe": granite,
        "glm4moe": glm4moe,
        "gpt-oss": gpt_oss,
    }
)
"""By `general.architecture`."""


def trace(metadata: Mapping[str, object], tensors: Mapping[str, Tensor]) -> tuple[Spec, Program]:
    architecture = str(metadata.get("general.architecture", "(none given)"))
    if architecture not in FAMILIES:
        raise ModelError(
            f"The model's architecture is {architecture!r:.60}; "
            f"supported: {', '.join(sorted(FAMILIES))}."
        )
    settings, tracer = Settings(metadata, architecture), Tracer(tensors)
    spec = read_spec(settings)
    return spec, tracer.finish(FAMILIES[architecture](Net(tracer, settings, spec)))
