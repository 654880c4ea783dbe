"""How the sizes of a Llama model become GGUF's keys and tensors."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

ROPE_FACTORS = "rope_freqs.weight"
EMBEDDING = "token_embd.weight"
HEAD = "output.weight"


@dataclass(frozen=True, slots=True)
class Llama3Scaling:
    """Llama 3.1 slows the pairs that turn seldom within the original context."""

    factor: float = 8.0
    low_turns: float = 1.0
    high_turns: float = 4.0
    original_context: int = 8192

    def factors(self, dims: int, base: float) -> NDArray[np.float32]:
        """What each pair's frequency is divided by."""
        turns = self.original_context * base ** (-np.arange(0, dims, 2) / dims) / (2 * np.pi)
        speed = np.interp(turns, (self.low_turns, self.high_turns), (1 / self.factor, 1.0))
        return np.asarray(1 / speed, np.float32)


@dataclass(frozen=True, slots=True)
class Shape:
    layers: int
    width: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    tied: bool = False
    rope_base: float = 10_000.0
    rope_scaling: Llama3Scaling | None = None
    norm_epsilon: float = 1e-5

    def with_layers(self, layers: int) -> "Shape":
        return replace(self, layers=layers)

    def metadata(self) -> dict[str, object]:
        return {
            "general.architecture": "llama",
            "general.type": "model",
            "general.quantization_version": 2,
            "llama.block_count": self.layers,
            "llama.context_length": self.context,
            "llama.embedding_length": self.width,
            "llama.feed_forward_length": self.ffn,
            "llama.attention.head_count": self.heads,
            "llama.attention.head_count_kv": self.kv_heads,
            "llama.attention.key_length": self.head_size,
            "llama.attention.value_length": self.head_size,
            "llama.attention.layer_norm_rms_epsilon": float(self.norm_epsilon),
            "llama.rope.dimension_count": self.head_size,
            "llama.rope.freq_base": float(self.rope_base),
            "llama.vocab_size": self.vocabulary,
        }

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """In the order of use, so that streaming reads the file forwards."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        layer: dict[str, tuple[int, ...]] = {
            "attn_norm": (self.width,),
            "attn_q": (queries, self.width),
            "attn_k": (keys, self.width),
            "attn_v": (keys, self.width),
            "attn_output": (self.width, queries),
            "ffn_norm": (self.width,),
            "ffn_gate": (self.ffn, self.width),
            "ffn_up": (self.ffn, self.width),
            "ffn_down": (self.width, self.ffn),
        }
        shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (self.vocabulary, self.width)}
        if self.rope_scaling:
            shapes[ROPE_FACTORS] = (self.head_size // 2,)
        for index in range(self.layers):
            shapes |= {f"blk.{index}.{role}.weight": shape for role, shape in layer.items()}
        shapes["output_norm.weight"] = (self.width,)
        if not self.tied:
            shapes[HEAD] = (self.vocabulary, self.width)
        return shapes


def role(name: str) -> str:
    """`attn_q` for `blk.3.attn_q.weight`."""
    return name.split(".")[-2]
