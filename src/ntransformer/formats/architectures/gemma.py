"""The sizes of Gemma 4's layers. `Shape` has those of its global heads."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ntransformer.formats.architectures.streams import Sizes


@dataclass(frozen=True, slots=True)
class Proportional:
    """Only that share of the pairs turn, at the speeds that they would have among all."""

    share: float

    def factors(self, dims: int, base: float) -> NDArray[np.float32]:
        return np.where(np.arange(dims // 2) < int(dims * self.share / 2), 1, 1e30).astype("f4")


@dataclass(frozen=True, slots=True)
class Gemma:
    sliding: tuple[bool, ...]
    """For each layer."""
    sliding_kv_heads: int
    sliding_head_size: int
    values_are_keys: bool = False
    """In the global layers, before their norms."""
    borrowers: int = 0
    """So many of the last layers read the KV of earlier ones."""
    borrowers_ffn: int = 0
    """If it differs from the others'."""
    own_input: int = 0
    """The width of each layer's own embedding."""

    def borrows(self, layer: int) -> bool:
        return layer >= len(self.sliding) - self.borrowers

    def settings(self, kv_heads: int, ffn: int) -> dict[str, object]:
        widths = [self.ffn(layer, ffn) for layer in range(len(self.sliding))]
        return {
            "attention.sliding_window_pattern": np.array(self.sliding),
            "attention.head_count_kv": np.where(
                self.sliding, self.sliding_kv_heads, kv_heads
            ).astype("i4"),
            "attention.key_length_swa": self.sliding_head_size,
            "attention.value_length_swa": self.sliding_head_size,
            "rope.dimension_count_swa": self.sliding_head_size,
            "attention.shared_kv_layers": self.borrowers,
            "embedding_length_per_layer_input": self.own_input,
            "feed_forward_length": np.array(widths, np.int32) if self.borrowers_ffn else ffn,
        }

    def ffn(self, layer: int, usual: int) -> int:
        return self.borrowers_ffn if self.borrowers_ffn and self.borrows(layer) else usual

    def outer_shapes(self, width: int, vocabulary: int) -> dict[str, Sizes]:
        every = self.own_input * len(self.sliding)
        shapes: dict[str, Sizes] = {
            "per_layer_token_embd.weight": (vocabulary, every),
            "per_layer_model_proj.weight": (every, width),
            "per_layer_proj_norm.weight": (self.own_input,),
        }
        return shapes if every else {}

    def attention_shapes(
        self, layer: int, width: int, heads: int, kv_heads: int, size: int
    ) -> dict[str, Sizes]:
        if slides := self.sliding[layer]:
            kv_heads, size = self.sliding_kv_heads, self.sliding_head_size
        shapes: dict[str, Sizes] = {"attn_q": (heads * size, width), "attn_q_norm": (size,)}
        if not self.borrows(layer):
            shapes |= {"attn_k": (kv_heads * size, width), "attn_k_norm": (size,)}
            shapes |= {"attn_v": shapes["attn_k"]} if slides or not self.values_are_keys else {}
        return shapes | {"attn_output": (width, heads * size), "post_attention_norm": (width,)}

    def closing_shapes(self, width: int) -> dict[str, Sizes]:
        """What follows a layer's FFN."""
        shapes: dict[str, Sizes] = {"post_ffw_norm": (width,)}
        if size := self.own_input:
            shapes |= {"inp_gate": (size, width), "proj": (width, size), "post_norm": (width,)}
        return shapes | {"layer_output_scale": (1,)}
