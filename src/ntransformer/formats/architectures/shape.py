"""How the sizes of a model become GGUF's keys and tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from ntransformer.formats.architectures.gemma import Gemma, Proportional
from ntransformer.formats.architectures.inkling import UNQUANTIZED, Inkling
from ntransformer.formats.architectures.latent import Latent
from ntransformer.formats.architectures.layouts import LLAMA, Layout
from ntransformer.formats.architectures.streams import NGRAM_TABLE, Indexer, Ngrams, Streams
from ntransformer.formats.architectures.streams import Sizes as Sizes
from ntransformer.formats.quant import QuantType

ROPE_FACTORS = "rope_freqs.weight"
EMBEDDING = "token_embd.weight"
HEAD = "output.weight"

_SMALL = ("ffn_gate_inp", "ssm_conv1d", "ple_conv1d")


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
class Mixture:
    count: int
    used: int
    ffn: int
    shared_ffn: int = 0
    dense_layers: int = 0
    """The first layers may have a plain FFN instead."""
    type: QuantType | None = None
    """For experts that were published quantized, and so keep their type in any mix."""

    def settings(self) -> dict[str, object]:
        optional = {
            "expert_shared_feed_forward_length": self.shared_ffn,
            "leading_dense_block_count": self.dense_layers,
        }
        return {
            "expert_count": self.count,
            "expert_used_count": self.used,
            "expert_feed_forward_length": self.ffn,
            **{key: value for key, value in optional.items() if value},
        }


@dataclass(frozen=True, slots=True)
class DeltaNet:
    key_heads: int
    heads: int
    head_size: int
    taps: int = 4
    attention_every: int = 4
    merged: bool = False
    """Matrices with one input are joined in pairs, as llama.cpp 1.0 writes dense models."""
    grouped: bool = False
    """The heads that share a key stay together, as in Qwen3-Next."""

    def settings(self) -> dict[str, object]:
        return {
            "ssm.group_count": self.key_heads,
            "ssm.time_step_rank": self.heads,
            "ssm.state_size": self.head_size,
            "ssm.inner_size": self.heads * self.head_size,
            "ssm.conv_kernel": self.taps,
            "full_attention_interval": self.attention_every,
        }

    def is_recurrent(self, layer: int) -> bool:
        return (layer + 1) % self.attention_every != 0

    def tensor_shapes(self, width: int) -> dict[str, Sizes]:
        values = self.heads * self.head_size
        channels = 2 * self.key_heads * self.head_size + values
        rows = {"attn_qkv": channels, "attn_gate": values}
        rows |= {"ssm_beta": self.heads, "ssm_alpha": self.heads}
        if self.merged:
            rows = {"attn_qkv_gate": channels + values, "ssm_beta_alpha": 2 * self.heads}
        if self.grouped:
            rows = {"attn_qkv": channels, "attn_gate": values, "ssm_ba": 2 * self.heads}
        return {
            **{name: (count, width) for name, count in rows.items()},
            "ssm_conv1d": (channels, self.taps),
            "ssm_a": (self.heads,),
            "ssm_dt.bias": (self.heads,),
            "ssm_norm": (self.head_size,),
            "ssm_out": (width, values),
        }


@dataclass(frozen=True, slots=True)
class DraftHead:
    """MTP, or NextN: one more attention layer, which guesses at the token after the next."""

    own_tables: bool = False
    """It has an embedding and an output matrix of its own, as in GLM-4.5."""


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
    rope_scaling: Llama3Scaling | Proportional | None = None
    rope_dims: int | None = None
    """If RoPE turns less than the whole head."""
    norm_epsilon: float = 1e-5
    layout: Layout = LLAMA
    experts: Mixture | None = None
    delta_net: DeltaNet | None = None
    draft_head: DraftHead | None = None
    streams: Streams | None = None
    indexer: Indexer | None = None
    ngrams: Ngrams | None = None
    gemma: Gemma | None = None
    latent: Latent | None = None
    inkling: Inkling | None = None
    settings: Mapping[str, object] = field(default_factory=dict)
    """Keys that size no tensor, without the architecture's name before them."""

    @property
    def blocks(self) -> int:
        """GGUF numbers the draft head as the layer after the last."""
        return self.layers + bool(self.draft_head)

    def with_layers(self, layers: int) -> "Shape":
        ngrams = self.ngrams if self.ngrams and self.ngrams.layer < layers else None
        gemma = self.gemma
        if gemma and layers != self.layers:
            sliding = tuple(np.resize(gemma.sliding, layers).tolist())
            gemma = replace(gemma, sliding=sliding, borrowers=0)
        inkling = self.inkling and self.inkling.with_layers(layers)
        return replace(self, layers=layers, ngrams=ngrams, gemma=gemma, inkling=inkling)

    @property
    def tokens(self) -> int:
        """The rows of the tables past these are padding, where the file can say so."""
        return self.vocabulary - (self.inkling.padding if self.inkling else 0)

    def attends(self, layer: int) -> bool:
        return not (self.delta_net and layer < self.layers and self.delta_net.is_recurrent(layer))

    def rope_factors(self) -> NDArray[np.float32]:
        assert self.rope_scaling
        return self.rope_scaling.factors(self.rope_dims or self.head_size, self.rope_base)

    def metadata(self) -> dict[str, object]:
        settings = {
            "block_count": self.blocks,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.ffn,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": float(self.norm_epsilon),
            "rope.dimension_count": self.rope_dims or self.head_size,
            "rope.freq_base": float(self.rope_base),
            "vocab_size": self.vocabulary,
            **(self.experts.settings() if self.experts else {}),
            **(self.delta_net.settings() if self.delta_net else {}),
            **(self.streams.settings() if self.streams else {}),
            **(
                self.indexer.settings([*map(self.attends, range(self.blocks))])
                if self.indexer
                else {}
            ),
            **(self.ngrams.settings() if self.ngrams else {}),
            **(self.gemma.settings(self.kv_heads, self.ffn) if self.gemma else {}),
            **(self.latent.settings() if self.latent else {}),
            **(self.inkling.settings(self.vocabulary) if self.inkling else {}),
            **({"nextn_predict_layers": 1} if self.draft_head else {}),
            **self.settings,
        }
        return {
            "general.architecture": self.layout.architecture,
            "general.type": "model",
            "general.quantization_version": 2,
            **{f"{self.layout.architecture}.{key}": value for key, value in settings.items()},
        }

    def tensor_shapes(self) -> dict[str, Sizes]:
        """In the order of use, so that streaming reads the file forwards."""
        shapes: dict[str, Sizes] = {EMBEDDING: (self.vocabulary, self.width)}
        if self.rope_scaling:
            shapes[ROPE_FACTORS] = ((self.rope_dims or self.head_size) // 2,)
        if self.gemma:
            shapes |= self.gemma.outer_shapes(self.width, self.vocabulary)
        if self.inkling:
            shapes["token_embd_norm.weight"] = shapes["output_res_query.weight"] = (self.width,)
        for layer in range(self.layers):
            if self.ngrams and self.streams and layer == self.ngrams.layer:
                shapes |= self._named(
                    layer, self.ngrams.tensor_shapes(self.width, self.streams.count)
                )
            shapes |= self._named(layer, self._attention(layer) | self._ffn(layer))
        last = self._norm_or_mixer("output_norm", "output_hc", injects=False)
        shapes |= {f"{name}.weight": sizes for name, sizes in last.items()}
        if not self.tied:
            shapes[HEAD] = (self.vocabulary, self.width)
        if self.ngrams:
            shapes[NGRAM_TABLE] = (self.ngrams.rows, self.ngrams.head_size)
        if self.draft_head:
            shapes |= self._named(self.layers, self._draft_head(self.draft_head))
        return shapes

    def _norm_or_mixer(self, norm: str, mixer: str, *, injects: bool = True) -> dict[str, Sizes]:
        if self.streams:
            return self.streams.tensor_shapes(mixer, self.width, injects=injects)
        return {norm: (self.width,)}

    def _named(self, layer: int, roles: Mapping[str, Sizes]) -> dict[str, Sizes]:
        shapes = {}
        for role, sizes in roles.items():
            ending = "" if role == "ssm_a" or role.endswith((".bias", ".scale")) else ".weight"
            shapes[f"blk.{layer}.{role}{ending}"] = sizes
            if role in self.layout.biased:
                shapes[f"blk.{layer}.{role}.bias"] = sizes[:-1]
        return shapes

    def _draft_head(self, head: DraftHead) -> dict[str, Sizes]:
        table = (self.vocabulary, self.width)
        return {
            **({"nextn.embed_tokens": table} if head.own_tables else {}),
            "nextn.enorm": (self.width,),
            "nextn.hnorm": (self.width * (self.streams.count if self.streams else 1),),
            "nextn.eh_proj": (self.width, 2 * self.width),
            **self._attention(self.layers),
            **self._ffn(self.layers),
            **self._norm_or_mixer("nextn.shared_head_norm", "nextn.hc_head", injects=False),
            **({"nextn.shared_head_head": table} if head.own_tables else {}),
        }

    def _attention(self, layer: int) -> dict[str, Sizes]:
        sizes = self.width, self.heads, self.kv_heads, self.head_size
        if self.inkling:
            return self.inkling.attention_shapes(layer, *sizes)
        shapes = self._norm_or_mixer("attn_norm", "hc_attn")
        if self.delta_net and not self.attends(layer):
            return shapes | self.delta_net.tensor_shapes(self.width)
        if self.latent:
            return shapes | self.latent.tensor_shapes(self.width, self.heads)
        if self.gemma:
            return shapes | self.gemma.attention_shapes(layer, *sizes)
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        shapes["attn_q"] = (queries * (2 if self.layout.gated_queries else 1), self.width)
        shapes["attn_k"] = shapes["attn_v"] = (keys, self.width)
        if self.layout.head_norms:
            shapes["attn_q_norm"] = shapes["attn_k_norm"] = (self.head_size,)
        if self.indexer:
            shapes |= self.indexer.tensor_shapes(self.width)
        if self.layout.sinks:
            shapes["attn_sinks"] = (self.heads,)
        if self.layout.branch_norms:
            shapes["attn_gate"] = (queries, self.width)
            shapes["post_attention_norm"] = shapes["post_ffw_norm"] = (self.width,)
        return shapes | {"attn_output": (self.width, queries)}

    def _ffn(self, layer: int) -> dict[str, Sizes]:
        shapes = self._norm_or_mixer(self.layout.ffn_norm, "hc_ffn")
        experts = self.experts
        if self.gemma:
            shapes |= self._swiglu("", self.gemma.ffn(layer, self.ffn))
            shapes |= self._experts_beside_ffn(experts) if experts else {}
            return shapes | self.gemma.closing_shapes(self.width)
        if not experts or layer < experts.dense_layers:
            return shapes | self._swiglu("", self.ffn)
        shapes["ffn_gate_inp"] = (experts.count, self.width)
        if self.layout.choice_bias:
            shapes["exp_probs_b.bias"] = (experts.count,)
        if experts.shared_ffn:
            shapes |= self._swiglu("_shexp", experts.shared_ffn)
            if self.layout.shared_gate:
                shapes["ffn_gate_inp_shexp"] = (self.width,)
        if self.inkling:
            return shapes | self.inkling.ffn_shapes(self.width, experts.count, experts.ffn)
        return shapes | self._swiglu("_exps", experts.ffn, experts.count)

    def _experts_beside_ffn(self, experts: Mixture) -> dict[str, Sizes]:
        vectors = ("ffn_gate_inp.scale", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
        return {
            **dict.fromkeys(vectors, (self.width,)),
            "ffn_gate_inp": (experts.count, self.width),
            **self._swiglu("_exps", experts.ffn, experts.count),
            "ffn_down_exps.scale": (experts.count,),
        }

    def _swiglu(self, suffix: str, hidden: int, *count: int) -> dict[str, Sizes]:
        return {
            f"ffn_gate{suffix}": (*count, hidden, self.width),
            f"ffn_up{suffix}": (*count, hidden, self.width),
            f"ffn_down{suffix}": (*count, self.width, hidden),
        }


def role(name: str) -> str:
    """`attn_q` for `blk.3.attn_q.weight`, and `attn_q.bias` for its bias."""
    return name.removesuffix(".weight").split(".", 2)[-1]


def layer_of(name: str) -> int | None:
    return int(name.split(".")[1]) if name.startswith("blk.") else None


def stays_f32(name: str, sizes: Sizes) -> bool:
    """Vectors, and the small matrices that no file quantizes."""
    is_small = role(name) in _SMALL or role(name).endswith(UNQUANTIZED)
    return len(sizes) == 1 or name.endswith(".bias") or is_small
