"""The small model of each family that can draft for the larger ones, and where to fetch it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ntransformer.formats.architectures.layouts import LAYOUTS
from ntransformer.formats.architectures.mixes import MIXES, matrix_types
from ntransformer.formats.architectures.shape import DeltaNet, Mixture, Shape
from ntransformer.formats.gguf.model_file import ModelFile
from ntransformer.formats.quant import F32
from ntransformer.formats.synth.shapes import SHAPES
from ntransformer.formats.tensor import Tensor

SIZE_TOLERANCE = 0.01
"""Of a vocabulary: enough for padding and added tokens, and less than families differ by."""


@dataclass(frozen=True, slots=True)
class KnownDraft:
    repo: str
    type: str
    shape: Shape
    architectures: tuple[str, ...]
    """Of the models that it drafts for. Where that and the vocabulary's size leave doubt:"""
    pre: str | None = None
    token: tuple[int, str] | None = None
    named: str = ""

    @property
    def name(self) -> str:
        return f"hf:{self.repo}:{self.type}"

    def suits(self, metadata: Mapping[str, object]) -> bool:
        """As far as can be told before it is fetched."""
        tokens = metadata.get("tokenizer.ggml.tokens")
        return (
            str(metadata.get("general.architecture")) in self.architectures
            and isinstance(tokens, list)
            and abs(len(tokens) / self.shape.vocabulary - 1) <= SIZE_TOLERANCE
            and self.pre in (None, str(metadata.get("tokenizer.ggml.pre")))
            and (self.token is None or tokens[self.token[0]] == self.token[1])
            and self.named in str(metadata.get("general.name")).lower()
        )

    def outline(self) -> ModelFile:
        """Enough of its header to plan with. It has no vocabulary, and no file to read."""
        types = matrix_types(MIXES[self.type.lower()], self.shape)
        tensors = {
            name: Tensor(name, types.get(name, F32), sizes)
            for name, sizes in self.shape.tensor_shapes().items()
        }
        return ModelFile((Path(self.name),), self.shape.metadata(), tensors, self.name)


def _shape(
    architecture: str, layers: int, width: int, ffn: int, heads: tuple[int, int, int], tokens: int
) -> Shape:
    """`heads` are the queries', the KV's and their size. RoPE and context do not change a plan."""
    layout = LAYOUTS[architecture]
    return Shape(layers, width, ffn, *heads, tokens, context=32_768, tied=True, layout=layout)


_QWEN25 = replace(_shape("qwen2", 24, 896, 4864, (14, 2, 64), 151_936), tied=False)
"""Qwen's own files repeat the embedding table as the output matrix."""

KNOWN_DRAFTS = (
    KnownDraft("bartowski/Llama-3.2-1B-Instruct-GGUF", "Q4_K_M", SHAPES["llama-1b"], ("llama",)),
    KnownDraft(
        "TheBloke/TinyLlama-1.1B-Chat-v1.0-GGUF",
        "Q4_K_M",
        replace(_shape("llama", 22, 2048, 5632, (32, 4, 64), 32_000), tied=False),
        ("llama",),
        # Mistral 7B and Mixtral have as many tokens as Llama 2, but other ones.
        token=(278, "▁the"),
    ),
    KnownDraft(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "Q8_0", SHAPES["smollm2-135m"], ("llama",), "smollm"
    ),
    KnownDraft(
        "mistralai/Ministral-3-3B-Instruct-2512-GGUF",
        "Q4_K_M",
        _shape("mistral3", 26, 3072, 9216, (32, 8, 128), 131_072),
        ("mistral3", "llama"),
        "tekken",
    ),
    KnownDraft("Qwen/Qwen2.5-Coder-0.5B-Instruct-GGUF", "Q8_0", _QWEN25, ("qwen2",), named="coder"),
    KnownDraft("Qwen/Qwen2.5-0.5B-Instruct-GGUF", "Q8_0", _QWEN25, ("qwen2",)),
    KnownDraft(
        "Qwen/Qwen3-0.6B-GGUF",
        "Q8_0",
        _shape("qwen3", 28, 1024, 3072, (16, 8, 128), 151_936),
        ("qwen3", "qwen3moe"),
    ),
    KnownDraft(
        "unsloth/Qwen3.5-0.8B-GGUF",
        "Q8_0",
        replace(
            SHAPES["qwen35-27b"],
            layers=24,
            width=1024,
            ffn=3584,
            heads=8,
            kv_heads=2,
            tied=True,
            delta_net=DeltaNet(key_heads=16, heads=16, head_size=128),
            draft_head=None,
        ),
        ("qwen35", "qwen35moe"),
    ),
    KnownDraft(
        "bartowski/granite-3.1-1b-a400m-instruct-GGUF",
        "Q4_K_M",
        replace(
            _shape("granitemoe", 24, 1024, 512, (16, 8, 64), 49_155),
            experts=Mixture(count=32, used=8, ffn=512),
            settings={"logit_scale": 6.0},
        ),
        ("granite", "granitemoe"),
    ),
)


def known_draft(metadata: Mapping[str, object]) -> KnownDraft | None:
    return next((draft for draft in KNOWN_DRAFTS if draft.suits(metadata)), None)
