"""The sizes of latent attention. `Shape` has the row that is cached, and the part that turns."""

from dataclasses import dataclass

from ntransformer.formats.architectures.streams import Sizes


@dataclass(frozen=True, slots=True)
class Latent:
    query_rank: int
    """0 if the queries come from one matrix."""
    rank: int
    still: int
    """The values of a head's key that do not turn."""
    turning: int
    value_size: int

    def settings(self) -> dict[str, object]:
        return {
            "attention.q_lora_rank": self.query_rank,
            "attention.kv_lora_rank": self.rank,
            "attention.value_length": self.rank,
            "attention.key_length_mla": self.still + self.turning,
            "attention.value_length_mla": self.value_size,
        }

    def tensor_shapes(self, width: int, heads: int) -> dict[str, Sizes]:
        queries, low = heads * (self.still + self.turning), self.query_rank
        shapes: dict[str, Sizes] = {"attn_q": (queries, width)}
        if low:
            shapes = {"attn_q_a": (low, width), "attn_q_a_norm": (low,), "attn_q_b": (queries, low)}
        return shapes | {
            "attn_kv_a_mqa": (self.rank + self.turning, width),
            "attn_kv_a_norm": (self.rank,),
            "attn_k_b": (heads, self.rank, self.still),
            "attn_v_b": (heads, self.value_size, self.rank),
            "attn_output": (width, heads * self.value_size),
        }
