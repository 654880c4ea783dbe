"""Files with a real model's shapes and type mix but random weights, for timing a machine."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import TypeVar

import numpy as np

from ntransformer.errors import InputError
from ntransformer.formats.architectures.gemma import Gemma, Proportional
from ntransformer.formats.architectures.inkling import Inkling, Loop
from ntransformer.formats.architectures.latent import Latent
from ntransformer.formats.architectures.layouts import LAYOUTS
from ntransformer.formats.architectures.mixes import MIXES, matrix_types
from ntransformer.formats.architectures.shape import (
    DeltaNet,
    DraftHead,
    Llama3Scaling,
    Mixture,
    Shape,
)
from ntransformer.formats.architectures.streams import Indexer, Streams, even_ngrams
from ntransformer.formats.gguf.model_file import user_path
from ntransformer.formats.quant import MXFP4
from ntransformer.formats.synth.random_model import RandomModel, random_model, write_random
from ntransformer.formats.synth.vocabulary import CHATML, LLAMA3
from ntransformer.progress import Progress, silent

_LLAMA3_VOCABULARY = 128_256

_Choice = TypeVar("_Choice")


def _llama3(layers: int, width: int, ffn: int, heads: int, small: bool = False) -> Shape:
    """The small models of Llama 3.2 tie their head and stretch RoPE further than Llama 3.1."""
    return Shape(
        layers=layers,
        width=width,
        ffn=ffn,
        heads=heads,
        kv_heads=8,
        head_size=width // heads,
        vocabulary=_LLAMA3_VOCABULARY,
        context=131_072,
        tied=small,
        rope_base=500_000.0,
        rope_scaling=Llama3Scaling(factor=32.0 if small else 8.0),
    )


_QWEN35 = Shape(
    layers=64,
    width=5120,
    ffn=17_408,
    heads=24,
    kv_heads=4,
    head_size=256,
    vocabulary=248_320,
    context=262_144,
    rope_base=10_000_000.0,
    rope_dims=64,
    norm_epsilon=1e-6,
    layout=LAYOUTS["qwen35"],
    delta_net=DeltaNet(key_heads=16, heads=48, head_size=128, merged=True),
    draft_head=DraftHead(),
    settings={"rope.dimension_sections": np.array([11, 11, 10, 0], np.int32)},
)
_FIVE_WINDOWS = (True,) * 5 + (False,)
_GEMMA4 = Shape(
    layers=30,
    width=2816,
    ffn=2112,
    heads=16,
    kv_heads=2,
    head_size=512,
    vocabulary=262_144,
    context=262_144,
    tied=True,
    rope_base=1_000_000.0,
    rope_scaling=Proportional(0.25),
    norm_epsilon=1e-6,
    layout=LAYOUTS["gemma4"],
    gemma=Gemma(_FIVE_WINDOWS * 5, 8, 256, values_are_keys=True),
    settings={
        "attention.sliding_window": 1024,
        "rope.freq_base_swa": 10_000.0,
        "final_logit_softcapping": 30.0,
    },
)

SHAPES: Mapping[str, Shape] = MappingProxyType(
    {
        "smollm2-135m": Shape(
            layers=30,
            width=576,
            ffn=1536,
            heads=9,
            kv_heads=3,
            head_size=64,
            vocabulary=49_152,
            context=8192,
            tied=True,
            rope_base=100_000.0,
        ),
        "llama-1b": _llama3(layers=16, width=2048, ffn=8192, heads=32, small=True),
        "llama-3b": _llama3(layers=28, width=3072, ffn=8192, heads=24, small=True),
        "llama-8b": _llama3(layers=32, width=4096, ffn=14_336, heads=32),
        "llama-70b": _llama3(layers=80, width=8192, ffn=28_672, heads=64),
        "qwen3-30b-a3b": Shape(
            layers=48,
            width=2048,
            ffn=6144,
            heads=32,
            kv_heads=4,
            head_size=128,
            vocabulary=151_936,
            context=40_960,
            rope_base=1_000_000.0,
            norm_epsilon=1e-6,
            layout=LAYOUTS["qwen3moe"],
            experts=Mixture(count=128, used=8, ffn=768),
        ),
        "qwen35-27b": _QWEN35,
        "qwen35-35b-a3b": replace(
            _QWEN35,
            layers=40,
            width=2048,
            ffn=512,
            heads=16,
            kv_heads=2,
            layout=LAYOUTS["qwen35moe"],
            experts=Mixture(count=256, used=8, ffn=512, shared_ffn=512),
            delta_net=DeltaNet(key_heads=16, heads=32, head_size=128),
        ),
        # Its rank and the widths of its indexer and table are not published, so they are guesses.
        "qwen4-35b-a3b": replace(
            _QWEN35,
            layers=40,
            width=2048,
            ffn=512,
            heads=16,
            kv_heads=2,
            layout=LAYOUTS["qwen4exp"],
            experts=Mixture(count=256, used=8, ffn=512, shared_ffn=512),
            delta_net=DeltaNet(key_heads=16, heads=32, head_size=128),
            streams=Streams(count=4, rank=320),
            indexer=Indexer(heads=4, head_size=256, budget=2048, block=4),
            ngrams=even_ngrams(16, 10_000_000, head_size=128, end_token=248_044),
        ),
        "qwen3.8-flash-next": replace(
            _QWEN35,
            layers=48,
            width=2560,
            ffn=640,
            heads=24,
            kv_heads=2,
            layout=LAYOUTS["qwen4exp"],
            experts=Mixture(count=512, used=10, ffn=640, shared_ffn=640),
            delta_net=DeltaNet(key_heads=16, heads=48, head_size=128),
            streams=Streams(count=4, rank=320),
            indexer=Indexer(heads=4, head_size=128, budget=2048, block=4),
            ngrams=even_ngrams(16, 20_000_000, head_size=160, end_token=248_044),
        ),
        "qwen3next-80b-a3b": replace(
            _QWEN35,
            layers=48,
            width=2048,
            ffn=5120,
            heads=16,
            kv_heads=2,
            vocabulary=151_936,
            layout=LAYOUTS["qwen3next"],
            experts=Mixture(count=512, used=10, ffn=512, shared_ffn=512),
            delta_net=DeltaNet(key_heads=16, heads=32, head_size=128, grouped=True),
            draft_head=None,
            settings={},
        ),
        "gemma4-26b-a4b": replace(_GEMMA4, experts=Mixture(count=128, used=8, ffn=704)),
        "gemma4-31b": replace(
            _GEMMA4,
            layers=60,
            width=5376,
            ffn=21_504,
            heads=32,
            kv_heads=4,
            gemma=Gemma(_FIVE_WINDOWS * 10, 16, 256, values_are_keys=True),
        ),
        "glm-4.7-flash": Shape(
            layers=47,
            width=2048,
            ffn=10_240,
            heads=20,
            kv_heads=1,
            head_size=576,
            vocabulary=154_880,
            context=202_752,
            rope_base=1_000_000.0,
            rope_dims=64,
            layout=LAYOUTS["deepseek2"],
            experts=Mixture(count=64, used=4, ffn=1536, shared_ffn=1536, dense_layers=1),
            latent=Latent(query_rank=768, rank=512, still=192, turning=64, value_size=256),
            draft_head=DraftHead(),
            settings={
                "expert_shared_count": 1,
                "expert_gating_func": 2,
                "expert_weights_norm": True,
                "expert_weights_scale": 1.8,
            },
        ),
        "inkling-2-mini": Shape(
            layers=24,
            width=2304,
            ffn=1152,
            heads=24,
            kv_heads=8,
            head_size=128,
            vocabulary=201_024,
            context=1_048_576,
            norm_epsilon=1e-6,
            layout=LAYOUTS["inkling2_loop"],
            experts=Mixture(count=128, used=8, ffn=1152),
            inkling=Inkling(_FIVE_WINDOWS * 4, 1024, 1024, 6, Loop(6, 18, 3, 64), padding=966),
            settings={"expert_weights_scale": 8.0, "final_logit_softcapping": 30.0},
        ),
        "smollm3-3b": Shape(
            layers=36,
            width=2048,
            ffn=11_008,
            heads=16,
            kv_heads=4,
            head_size=128,
            vocabulary=_LLAMA3_VOCABULARY,
            context=65_536,
            tied=True,
            rope_base=5_000_000.0,
            norm_epsilon=1e-6,
            layout=LAYOUTS["smollm3"],
        ),
        "muse-glimmer-30b": Shape(
            layers=52,
            width=6656,
            ffn=19_968,
            heads=32,
            kv_heads=2,
            head_size=128,
            vocabulary=202_048,
            context=131_072,
            rope_base=500_000.0,
            layout=LAYOUTS["muse-glimmer"],
            settings={
                "attention.sliding_window": 2048,
                "logit_scale": 0.196,
                "final_logit_softcapping": 20.0,
            },
        ),
        "gpt-oss-120b": Shape(
            layers=36,
            width=2880,
            ffn=2880,
            heads=64,
            kv_heads=8,
            head_size=64,
            vocabulary=201_088,
            context=131_072,
            rope_base=150_000.0,
            layout=LAYOUTS["gpt-oss"],
            experts=Mixture(count=128, used=4, ffn=2880, type=MXFP4),
            settings={
                "attention.sliding_window": 128,
                "rope.scaling.type": "yarn",
                "rope.scaling.factor": 32.0,
                "rope.scaling.original_context_length": 4096,
            },
        ),
    }
)

TYPES = tuple(MIXES)

_IS_SKEWED = MappingProxyType({"skewed": True, "uniform": False})


def describe(
    shape: str, type: str, layers: int | None = None, routing: str = "skewed"
) -> RandomModel:
    """The metadata and the tensors, at their offsets, of the file that `synthesize` would write."""
    sizes, mix = _choose("shape", shape, SHAPES), _choose("type", type, MIXES)
    name = f"{shape.lower()} (random weights)"
    if layers is None:
        layers = sizes.layers
    elif 1 <= layers <= sizes.layers:
        name = f"{shape.lower()}, {layers} layers (random weights)"
    else:
        raise InputError(f"{shape} can have 1 to {sizes.layers} layers, not {layers}.")
    model = random_model(
        sizes.with_layers(layers),
        LLAMA3 if sizes.vocabulary == _LLAMA3_VOCABULARY else CHATML,
        matrix_types(mix, sizes, layers).__getitem__,
        {"general.name": name, "general.file_type": mix.file_type},
    )
    return replace(model, skewed=_choose("routing", routing, _IS_SKEWED))


def synthesize(
    shape: str,
    type: str,
    out: str | os.PathLike[str],
    progress: Progress = silent,
    seed: int = 0,
    *,
    layers: int | None = None,
    routing: str = "skewed",
    overwrite: bool = False,
) -> Path:
    """Writes every byte of the model, so that reading it costs what a real one would."""
    if seed < 0:
        raise InputError(f"The seed must be 0 or more, not {seed}.")
    path = user_path(out)
    write_random(describe(shape, type, layers, routing), path, progress, seed, overwrite)
    return path


def _choose(what: str, name: str, choices: Mapping[str, _Choice]) -> _Choice:
    if name.lower() not in choices:
        raise InputError(f"Unknown {what} {name!r:.40}; choose from {', '.join(choices)}.")
    return choices[name.lower()]
