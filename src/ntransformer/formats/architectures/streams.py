"""The sizes of what Qwen4 adds to a hybrid: residual streams, an indexer and an n-gram table."""

from dataclasses import dataclass

import numpy as np

Sizes = tuple[int, ...]

NGRAM_TABLE = "per_layer_token_embd.weight"


@dataclass(frozen=True, slots=True)
class Streams:
    count: int
    rank: int

    def settings(self) -> dict[str, object]:
        return {"hyper_connection.count": self.count, "hyper_connection.low_rank": self.rank}

    def tensor_shapes(self, name: str, width: int, *, injects: bool) -> dict[str, Sizes]:
        whole = self.count * width
        return {
            f"{name}_norm": (whole,),
            f"{name}_down": (self.rank, whole),
            **({f"{name}_inject": (self.count, whole)} if injects else {}),
            f"{name}_up": (whole, self.rank),
        }


@dataclass(frozen=True, slots=True)
class Indexer:
    heads: int
    head_size: int
    budget: int
    block: int

    def settings(self, attends: list[bool]) -> dict[str, object]:
        return {
            "attention.indexer.head_count": self.heads,
            "attention.indexer.key_length": self.head_size,
            "attention.indexer.top_k": self.budget,
            "attention.compress_ratios": np.array(attends, np.int32) * np.int32(self.block),
        }

    def tensor_shapes(self, width: int) -> dict[str, Sizes]:
        return {
            "indexer.q_proj": (self.heads * self.head_size, width),
            "indexer.k_proj": (self.head_size, width),
            **dict.fromkeys(("indexer.q_norm", "indexer.k_norm"), (self.head_size,)),
        }


@dataclass(frozen=True, slots=True)
class Ngrams:
    layer: int
    head_size: int
    end_token: int
    rows: int = 0
    multipliers: tuple[int, ...] = ()
    offsets: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()
    taps: int = 4

    def settings(self) -> dict[str, object]:
        return {
            "embedding_length_per_layer_input": self.head_size,
            "ple.layers": np.array([self.layer], np.int32),
            "ple.ngram_size": len(self.multipliers),
            "ple.heads_per_ngram": len(self.sizes) // (len(self.multipliers) - 1),
            "ple.conv_kernel": self.taps,
            "ple.eos_token_id": self.end_token,
            "ple.layer_multipliers": np.array(self.multipliers, np.uint64),
            "ple.head_offsets": np.array(self.offsets, np.uint64),
            "ple.head_vocab_sizes": np.array(self.sizes, np.uint64),
        }

    def tensor_shapes(self, width: int, streams: int) -> dict[str, Sizes]:
        whole, recalled = streams * width, len(self.sizes) * self.head_size
        return {
            "ple_key": (whole, recalled),
            "ple_value": (width, recalled),
            **{f"ple_norm_{name}": (whole,) for name in ("key", "query", "conv")},
            "ple_conv1d": (whole, self.taps),
        }


def even_ngrams(heads: int, rows_each: int, head_size: int, end_token: int) -> Ngrams:
    """For a random model: bigrams and trigrams in layer 1, each head of another odd size."""
    sizes = tuple((rows_each | 1) + 2 * head for head in range(heads))
    offsets = tuple(sum(sizes[:head]) for head in range(heads))
    multipliers = (0x1588_D3B2_6C0F, 0x0B47_A91E_53D5, 0x1D03_7F64_E8A9)
    return Ngrams(1, head_size, end_token, sum(sizes), multipliers, offsets, sizes)
