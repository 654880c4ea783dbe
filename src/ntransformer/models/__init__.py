"""Model families: each is a short function over shared blocks, traced once."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType

from ntransformer.errors import ModelError, UnsupportedError
from ntransformer.formats.tensor import Tensor
from ntransformer.models.blocks import Net
from ntransformer.models.deepseek2 import deepseek2, deepseek2_draft_head
from ntransformer.models.experts import check_experts
from ntransformer.models.gemma4 import gemma4
from ntransformer.models.glm4moe import glm4moe, glm4moe_draft_head
from ntransformer.models.gpt_oss import gpt_oss
from ntransformer.models.granite import granite
from ntransformer.models.inkling2 import inkling2
from ntransformer.models.llama import llama
from ntransformer.models.muse_glimmer import muse_glimmer
from ntransformer.models.qwen2 import qwen2
from ntransformer.models.qwen3 import qwen3
from ntransformer.models.qwen4exp import qwen4exp, qwen4exp_draft_head
from ntransformer.models.qwen35 import qwen35, qwen35_draft_head
from ntransformer.models.settings import Settings
from ntransformer.models.smollm3 import smollm3
from ntransformer.models.spec import Spec, read_spec
from ntransformer.program.ops import Program
from ntransformer.program.rewrites import with_head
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
        "qwen3next": qwen35,
        "qwen4exp": qwen4exp,
        "smollm3": smollm3,
        "muse-glimmer": muse_glimmer,
        "gemma4": gemma4,
        "deepseek2": deepseek2,
        "inkling2": inkling2,
        "inkling2_loop": inkling2,
        "granite": granite,
        "granitemoe": granite,
        "glm4moe": glm4moe,
        "gpt-oss": gpt_oss,
    }
)
"""By `general.architecture`."""

DRAFT_HEADS: Mapping[str, Callable[[Net], Node]] = MappingProxyType(
    {
        **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), qwen35_draft_head),
        "qwen4exp": qwen4exp_draft_head,
        "glm4moe": glm4moe_draft_head,
        "deepseek2": deepseek2_draft_head,
    }
)


def trace(metadata: Mapping[str, object], tensors: Mapping[str, Tensor]) -> tuple[Spec, Program]:
    """The model without any draft head."""
    architecture = str(metadata.get("general.architecture", "(none given)"))
    settings, tracer = Settings(metadata, architecture), Tracer(tensors)
    is_rotated = any(key.startswith("prism.hadamard.") for key in metadata)
    settings.require(not is_rotated, "rotated weights (prism.hadamard)")
    if architecture not in FAMILIES:
        lacks = [f"the architecture {architecture!r:.60}", *settings.lacks]
        raise UnsupportedError(lacks, f"Supported architectures: {', '.join(sorted(FAMILIES))}.")
    with _naming_all(settings):
        spec = read_spec(settings)
        net = Net(tracer, settings, spec)
        if settings.has("expert_count"):
            check_experts(next(net.blocks()))
        return spec, tracer.finish(FAMILIES[architecture](net))


@contextmanager
def _naming_all(settings: Settings) -> Iterator[None]:
    """Once something is lacking, a later fault most likely only follows from that."""
    try:
        yield
    except UnsupportedError as error:
        raise UnsupportedError(settings.lacks + error.lacks) from None
    except ModelError:
        if not settings.lacks:
            raise
    if settings.lacks:
        raise UnsupportedError(settings.lacks) from None


def draft_head_tensors(spec: Spec, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of the layer after the model's last. A file may declare a head and leave it out, and a
    side file has it alone. Of several such layers the first is used, for every guess."""
    prefix = f"blk.{spec.layers}."
    if spec.architecture not in DRAFT_HEADS:
        return {}
    return {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def add_draft_head(
    program: Program, metadata: Mapping[str, object], tensors: Mapping[str, Tensor]
) -> Program:
    """`tensors` are the model's, with `draft_head_tensors` among them.

    A head that is not whole, or does not fit the model, is a `ModelError`.
    """
    settings = Settings(metadata, str(metadata["general.architecture"]))
    spec = read_spec(settings)
    outside = {name: tensor for name, tensor in tensors.items() if not name.startswith("blk.")}
    tracer = Tracer(outside | draft_head_tensors(spec, tensors), after=program)
    for name in outside:
        tracer.ignore(name)
    try:
        with _naming_all(settings):
            head = tracer.finish(DRAFT_HEADS[spec.architecture](Net(tracer, settings, spec)))
    except ModelError as error:
        raise ModelError(f"The draft head (MTP) cannot be used. {error}") from error
    return with_head(program, head)
