"""Where each of a GGUF's tensors lies in a checkpoint, and how it is rearranged on the way."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

from ntransformer.errors import ModelError
from ntransformer.formats import quant
from ntransformer.formats.architectures.layouts import STACKS
from ntransformer.formats.architectures.shape import (
    ROPE_FACTORS,
    DeltaNet,
    DraftHead,
    Shape,
    Sizes,
    layer_of,
    role,
)
from ntransformer.formats.architectures.streams import NGRAM_TABLE
from ntransformer.formats.convert.checkpoint import PACKED, WHOLE, Stored
from ntransformer.formats.convert.inkling_tensors import inkling_parts
from ntransformer.formats.convert.parts import Part
from ntransformer.formats.gguf import diagnosis

_MIXERS = MappingProxyType(
    {
        f"{ours}_{part}": f"{theirs}.{name}.weight"
        for ours, theirs in {
            "hc_attn": "attn_hyper_connection",
            "hc_ffn": "mlp_hyper_connection",
            "output_hc": "model.hyper_connection_mixer",
            "nextn.hc_head": "mtp.hyper_connection_mixer",
        }.items()
        for part, name in {
            "norm": "hc_norm",
            "down": "input_mix_weight_down",
            "up": "input_mix_weight_up",
            "inject": "block_inject_weight",
        }.items()
    }
)

_NAMES = MappingProxyType(
    {
        **_MIXERS,
        **{f"indexer.{x}_norm": f"self_attn.indexer.{x}_layernorm.weight" for x in "qk"},
        **{f"ple_{x}": f"ple.{x}_proj.weight" for x in ("key", "value")},
        **{
            f"ple_{x}": f"ple.{x}.weight" for x in ("norm_key", "norm_query", "norm_conv", "conv1d")
        },
        "token_embd": "model.embed_tokens.weight",
        "output_norm": "model.norm.weight",
        "output": "lm_head.weight",
        "attn_norm": "input_layernorm.weight",
        **{f"attn_{x}": f"self_attn.{x}_proj.weight" for x in "qkv"},
        **{f"attn_{x}_norm": f"self_attn.{x}_norm.weight" for x in "qk"},
        **{f"attn_q_{x}": f"self_attn.q_{x}_proj.weight" for x in "ab"},
        **{f"attn_{x}_a_norm": f"self_attn.{x}_a_layernorm.weight" for x in ("q", "kv")},
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa.weight",
        "attn_sinks": "self_attn.sinks",
        "attn_output": "self_attn.o_proj.weight",
        "attn_qkv": "linear_attn.in_proj_qkv.weight",
        "attn_gate": "linear_attn.in_proj_z.weight",
        "ssm_beta": "linear_attn.in_proj_b.weight",
        "ssm_alpha": "linear_attn.in_proj_a.weight",
        "ssm_ba": "linear_attn.in_proj_ba.weight",
        "ssm_conv1d": "linear_attn.conv1d.weight",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt": "linear_attn.dt_bias",
        "ssm_norm": "linear_attn.norm.weight",
        "ssm_out": "linear_attn.out_proj.weight",
        **dict.fromkeys(("ffn_norm", "post_attention_norm"), "post_attention_layernorm.weight"),
        **{f"ffn_{x}": f"mlp.{x}_proj.weight" for x in ("gate", "up", "down")},
        **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj.weight" for x in ("gate", "up", "down")},
        "ffn_gate_inp": "mlp.gate.weight",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate.weight",
        "exp_probs_b": "mlp.gate.e_score_correction_bias",
    }
)
"""By role. A bias has its matrix's name, with `.bias` for `.weight`."""

_BESIDE_BRANCH_NORMS = MappingProxyType(
    {
        "attn_gate": "self_attn.gate_proj.weight",
        "ffn_norm": "pre_feedforward_layernorm.weight",
        "post_ffw_norm": "post_feedforward_layernorm.weight",
    }
)

_GEMMA = MappingProxyType(
    {
        "per_layer_token_embd": "model.embed_tokens_per_layer.weight",
        "per_layer_model_proj": "model.per_layer_model_projection.weight",
        "per_layer_proj_norm": "model.per_layer_projection_norm.weight",
        "ffn_norm": "pre_feedforward_layernorm.weight",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2.weight",
        **{f"post_ffw_norm{n}": f"post_feedforward_layernorm{n}.weight" for n in ("", "_1", "_2")},
        "ffn_gate_inp": "router.proj.weight",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "inp_gate": "per_layer_input_gate.weight",
        "proj": "per_layer_projection.weight",
        "post_norm": "post_per_layer_input_norm.weight",
        "layer_output_scale": "layer_scalar",
    }
)

_QWEN_HEAD = MappingProxyType(
    {
        "nextn.eh_proj": "mtp.fc.weight",
        "nextn.enorm": "mtp.pre_fc_norm_embedding.weight",
        "nextn.hnorm": "mtp.pre_fc_norm_hidden.weight",
        "nextn.shared_head_norm": "mtp.norm.weight",
        **{role: name for role, name in _MIXERS.items() if role.startswith("nextn.")},
    }
)
"""Qwen keeps its draft head apart. GLM's is the layer after the last, and has GGUF's words."""

_SPELLINGS = (
    ("model.language_model.", "model."),
    ("language_model.", ""),
    ("model.mtp.", "mtp."),
    (".shared_head.", ".shared_head_"),
    (".block_sparse_moe.", ".mlp."),
    (".mlp.router.layer.", ".mlp.gate."),
    (".mlp.router.", ".mlp.gate."),
    (".mlp.input_linear.weight", ".mlp.experts.gate_up_proj"),
    (".mlp.output_linear.weight", ".mlp.experts.down_proj"),
    (".shared_mlp.input_linear.", ".mlp.shared_expert.gate_up_proj."),
    (".shared_mlp.output_linear.", ".mlp.shared_expert.down_proj."),
    (".shared_experts.", ".shared_expert."),
    (".w1.", ".gate_proj."),
    (".w2.", ".down_proj."),
    (".w3.", ".up_proj."),
)
"""Other families' words for the same tensors, replaced in this order."""

_NOT_TEXT = (
    "visual.",
    "vision_tower.",
    "multi_modal_projector.",
    "vision_adapter.",
    "vision_projection.",
    *("embed_vision.", "audio_tower.", "embed_audio."),
)
_PREDICTS = "eh_proj.weight"
_HALVES_OF_EH_PROJ = ("mtp.fc_embedding.weight", "mtp.fc_hidden.weight")
_HASHES = ("layer_multipliers", "ngram_heads_offsets", "ngram_heads_vocab_sizes")


def with_stored_head(shape: Shape, stored: Mapping[str, Stored]) -> Shape:
    """The tensors decide, since fine-tuning drops a draft head and leaves it in config.json."""
    names = set(map(_respell, stored))
    has_heads = shape.delta_net or shape.latent or shape.layout.architecture == "glm4moe"
    first = (
        _HALVES_OF_EH_PROJ[0] if shape.streams else _source(shape, shape.layers, "nextn.eh_proj")
    )
    if not has_heads or first not in names:
        return shape
    own_tables = _source(shape, shape.layers, "nextn.embed_tokens") in names
    return replace(shape, draft_head=DraftHead(own_tables))


def with_stored_hashes(folder: Path, shape: Shape, stored: Mapping[str, Stored]) -> Shape:
    if shape.ngrams is None:
        return shape
    prefix, named = _ngram_prefix(shape), {_respell(name): each for name, each in stored.items()}
    lists = [named.get(prefix + name) for name in _HASHES]
    found = [each for each in lists if each and each.dtype == WHOLE and len(each.shape) == 1]
    numbers = [tuple(each.read_raw(range(1))[0].tolist()) for each in found if each.shape[0] > 1]
    if len(numbers) < len(_HASHES) or min(map(min, numbers)) < 0:
        raise diagnosis.damaged(folder, f"it lacks sound lists {prefix}{{{','.join(_HASHES)}}}")
    shards = (each for name, each in named.items() if name.startswith(f"{prefix}ngram_embedding."))
    multipliers, offsets, sizes = numbers
    ngrams = replace(shape.ngrams, multipliers=multipliers, offsets=offsets, sizes=sizes)
    rows = sum(math.prod(each.shape[:-1]) for each in shards)
    return replace(shape, ngrams=replace(ngrams, rows=rows))


def find_parts(folder: Path, shape: Shape, stored: Mapping[str, Stored]) -> dict[str, list[Part]]:
    """By GGUF's names. Dropping an unknown tensor could change answers, so one is an error."""
    finder = _Finder(folder, shape, stored)
    parts = {
        name: finder.parts(name, sizes)
        for name, sizes in shape.tensor_shapes().items()
        if name != ROPE_FACTORS
    }
    if unknown := finder.unknown():
        raise ModelError(
            f"{folder} holds tensors that {shape.layout.architecture} does not have "
            f"({diagnosis.listed(unknown, 2)}), so this variant is not supported."
        )
    return parts


class _Finder:
    def __init__(self, folder: Path, shape: Shape, stored: Mapping[str, Stored]) -> None:
        self._folder = folder
        self._shape = shape
        self._stored = stored
        self._names = {_respell(name): name for name in stored}
        self._unused = set(self._names)

    def parts(self, name: str, sizes: Sizes) -> list[Part]:
        layer, kind = layer_of(name), role(name).removesuffix(".bias")
        prefix = _prefix(self._shape, layer)
        if self._shape.inkling:
            return inkling_parts(self._take, self._shape.inkling, layer, kind, sizes)
        if kind in STACKS:
            within = "" if self._shape.gemma else "mlp."
            return self._experts(f"{prefix}{within}experts.", kind.split("_")[1], sizes)
        if (latent := self._shape.latent) and kind in ("attn_k_b", "attn_v_b"):
            each = latent.still + latent.value_size
            both = self._take(f"{prefix}self_attn.kv_b_proj.weight", (sizes[0] * each, latent.rank))
            heads = (range(first, first + each) for first in range(0, sizes[0] * each, each))
            if kind == "attn_v_b":
                return [Part(both, rows[latent.still :]) for rows in heads]
            return [Part(both, rows[: latent.still], transposed=True) for rows in heads]
        if name == NGRAM_TABLE and self._shape.ngrams:
            return self._ngram_shards(sizes)
        if (indexer := self._shape.indexer) and kind in ("indexer.q_proj", "indexer.k_proj"):
            rows = range((indexer.heads + 1) * indexer.head_size)
            both = self._take(
                f"{prefix}self_attn.indexer.index_qk_proj.weight", (len(rows), sizes[1])
            )
            return [Part(both, rows[: sizes[0]] if kind == "indexer.q_proj" else rows[-sizes[0] :])]
        if self._shape.streams and kind == "nextn.eh_proj":
            left, right = (self._take(each, (sizes[0], sizes[0])) for each in _HALVES_OF_EH_PROJ)
            return [Part(left, range(sizes[0]), beside=right)]
        gain, delta_net = self._shape.layout.query_gain, self._shape.delta_net
        if gain and kind in ("attn_q_norm", "attn_k_norm"):
            # Any stored values will do to give it a size.
            weight = gain if kind == "attn_q_norm" else 1.0
            part = self.parts(f"blk.{layer}.attn_norm.weight", (self._shape.width,))[0]
            return [
                replace(
                    part,
                    columns=np.zeros(sizes, np.intp),
                    change=partial(np.full_like, fill_value=weight),
                )
            ]
        if delta_net and delta_net.grouped and kind in ("attn_qkv", "attn_gate"):
            qkv, z = _ungrouped(delta_net)
            both = self._take(
                f"{prefix}linear_attn.in_proj_qkvz.weight", (len(qkv) + len(z), sizes[1])
            )
            return [Part(both, z if kind == "attn_gate" else qkv)]
        source = _source(self._shape, layer, kind)
        if name.endswith(".bias"):
            source = source.replace(".weight", ".bias")
        merged = f"{prefix}mlp.shared_expert.gate_up_proj.weight"
        if kind in ("ffn_gate_shexp", "ffn_up_shexp") and merged in self._names:
            first = 0 if kind == "ffn_gate_shexp" else sizes[0]
            both = self._take(merged, (2 * sizes[0], sizes[1]))
            return [Part(both, range(first, first + sizes[0]))]
        part = Part(self._take(source, sizes), range(math.prod(sizes[:-1])))
        return [self._arrange(part, kind, sizes)]

    def unknown(self) -> list[str]:
        # A tied head and RoPE's frequencies are sometimes saved, though they follow from the rest.
        spare = ["lm_head.weight", *_NOT_TEXT, *(f"model.{part}" for part in _NOT_TEXT)]
        # What is left of the layers that predict further tokens could change only guesses.
        spare += ["mtp.", *(n.removesuffix(_PREDICTS) for n in self._names if _PREDICTS in n)]
        if gemma := self._shape.gemma:
            borrowers = filter(gemma.borrows, range(self._shape.layers))
            spare += (f"model.layers.{n}.self_attn.{x}_" for n in borrowers for x in "kv")
        left = (n for n in self._unused if not n.startswith((*spare,)) and ".inv_freq" not in n)
        return sorted(self._names[name] for name in left)

    def _ngram_shards(self, sizes: Sizes) -> list[Part]:
        prefix = _ngram_prefix(self._shape)
        self._unused -= {prefix + name for name in _HASHES}
        stem = f"{prefix}ngram_embedding."
        count = sum(name.startswith(f"{stem}shard_") for name in self._names)
        names = [f"{stem}shard_{number}.weight" for number in range(count)] or [f"{stem}weight"]
        rows = sizes[0] // len(names)
        return [Part(self._take(name, (rows, sizes[1])), range(rows)) for name in names]

    def _arrange(self, part: Part, kind: str, sizes: Sizes) -> Part:
        shape, order = self._shape, None
        if shape.layout.interleaved and kind in ("attn_q", "attn_k"):
            # transformers pairs value i of a head with i + half; GGUF pairs neighbours.
            order = np.arange(sizes[0]).reshape(-1, 2, shape.head_size // 2).swapaxes(1, 2).ravel()
        if shape.layout.branch_norms and kind.endswith("norm") and kind != "output_norm":
            return replace(part, change=lambda x: x + 1)
        if shape.delta_net:
            is_tiled = not shape.delta_net.grouped
            if kind == "ssm_out" and is_tiled:
                return replace(part, columns=_tiled(shape.delta_net, sizes[1]))
            if "norm" in kind:
                # Qwen3.5 stores these less 1, all but the one inside DeltaNet.
                return part if kind == "ssm_norm" else replace(part, change=lambda x: x + 1)
            if is_tiled and (kind.startswith("ssm_") or kind in ("attn_qkv", "attn_gate")):
                order = _tiled(shape.delta_net, sizes[0])
            if kind == "ssm_a":
                part = replace(part, change=lambda x: -np.exp(x))
        if order is None:
            return part
        return replace(part, columns=order) if len(sizes) == 1 else replace(part, rows=order)

    def _experts(self, prefix: str, matrix: str, sizes: Sizes) -> list[Part]:
        count, rows = sizes[:2]
        if f"{prefix}0.{matrix}_proj.weight" in self._names:
            names = (f"{prefix}{expert}.{matrix}_proj.weight" for expert in range(count))
            return [Part(self._take(name, sizes[1:]), range(rows)) for name in names]

        # Otherwise one tensor holds all experts, and gate and up are merged.
        name = prefix + ("down_proj" if matrix == "down" else "gate_up_proj")
        both, second = 1 if matrix == "down" else 2, int(matrix == "up")
        each = both * rows
        starts = range(0, count * each, each)
        if self._shape.layout.architecture != "gpt-oss":
            whole = self._take(name, (count, each, sizes[2]))
            return [Part(whole, range(at + second * rows, at + each)[:rows]) for at in starts]

        # In gpt-oss, gate and up take turns.
        turns = range(second, each, both)
        if len(sizes) == 2:
            return [Part(self._take(f"{name}_bias", (count, each)), range(count), turns)]
        columns = sizes[2]
        if self._shape.experts and self._shape.experts.type:
            blocks, rest = divmod(columns, quant.MXFP4.block_size)
            if rest:
                raise diagnosis.damaged(self._folder, f"MXFP4 cannot hold rows of {columns} values")
            codes = self._take(f"{name}_blocks", (count, each, blocks, 16), packed=True)
            codes = replace(codes, shape=(count * each, blocks * 16))
            scales = self._take(f"{name}_scales", (count, each, blocks), packed=True)
            return [
                Part(codes, range(at + second, at + each, both), scales=scales) for at in starts
            ]
        whole = self._take(name, (count, columns, each))
        return [
            Part(whole, range(at, at + columns), turns, transposed=True)
            for at in range(0, count * columns, columns)
        ]

    def _take(self, name: str, sizes: Sizes, packed: bool = False) -> Stored:
        if name not in self._names:
            raise diagnosis.damaged(self._folder, f"it has no tensor {name}")
        self._unused.discard(name)
        name = self._names[name]
        found = self._stored[name]
        if [n for n in found.shape if n != 1] != [n for n in sizes if n != 1]:
            fault = f"{name} is {found.shape}, but config.json implies {sizes}"
            raise diagnosis.damaged(self._folder, fault)
        if (found.dtype == PACKED) != packed or found.dtype == WHOLE:
            raise diagnosis.damaged(self._folder, f"{name} is stored as {found.dtype}")
        return replace(found, shape=sizes)


def _prefix(shape: Shape, layer: int | None) -> str:
    if layer is None:
        return ""
    is_qwen_head = shape.delta_net and layer == shape.layers
    return "mtp.layers.0." if is_qwen_head else f"model.layers.{layer}."


def _ngram_prefix(shape: Shape) -> str:
    assert shape.ngrams
    return f"{_prefix(shape, shape.ngrams.layer)}ple.ple_embedding."


def _source(shape: Shape, layer: int | None, kind: str) -> str:
    if shape.delta_net and kind in _QWEN_HEAD:
        return _QWEN_HEAD[kind]
    if shape.gemma and kind in _GEMMA:
        return _prefix(shape, layer) + _GEMMA[kind]
    if shape.layout.branch_norms and kind in _BESIDE_BRANCH_NORMS:
        return _prefix(shape, layer) + _BESIDE_BRANCH_NORMS[kind]
    name = f"{kind.removeprefix('nextn.')}.weight" if kind.startswith("nextn.") else _NAMES[kind]
    return _prefix(shape, layer) + name


def _respell(name: str) -> str:
    for theirs, ours in _SPELLINGS:
        name = name.replace(theirs, ours)
    return name


def _ungrouped(delta_net: DeltaNet) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The rows of q, k and v, and those of z. Qwen3-Next keeps together all four of each key."""
    size, values = delta_net.head_size, delta_net.heads // delta_net.key_heads * delta_net.head_size
    rows = np.arange(delta_net.key_heads * 2 * (size + values)).reshape(delta_net.key_heads, -1)
    *qkv, z = (part.ravel() for part in np.split(rows, [size, 2 * size, 2 * size + values], axis=1))
    return np.concatenate(qkv), z


def _tiled(delta_net: DeltaNet, size: int) -> NDArray[np.intp]:
    """The order of an axis that ends with the value heads, each one value or a whole head wide.

    A checkpoint keeps together the heads that share a key. In GGUF, head h has key h % key_heads.
    """
    values = min(size, delta_net.heads * delta_net.head_size)
    order = np.arange(size)
    grouped = order[size - values :].reshape(delta_net.key_heads, -1, values // delta_net.heads)
    return np.concatenate([order[: size - values], grouped.swapaxes(0, 1).ravel()])
