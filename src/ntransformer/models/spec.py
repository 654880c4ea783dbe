"""A model's sizes and settings, read from its metadata."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ntransformer.errors import ModelError

MAX_LAYERS = 1024


@dataclass(frozen=True, slots=True)
class Spec:
    architecture: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    norm_epsilon: float
    rope_dims: int
    rope_base: float
    rope_scale: float


class _Settings:
    """The keys under one architecture's prefix. All that we read are positive numbers."""

    def __init__(self, metadata: Mapping[str, object], architecture: str) -> None:
        self._metadata = metadata
        self._prefix = architecture + "."

    def get(self, key: str) -> object:
        return self._metadata.get(self._prefix + key)

    def number(self, key: str, default: float | None = None) -> float:
        value = self._metadata.get(self._prefix + key, default)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            found = "missing" if value is None else f"{value!r:.40}"
            raise ModelError(
                f"The model's {self._prefix}{key} is {found}, where a positive number is needed. "
                "Download or convert it again."
            )
        return value

    def count(self, key: str, default: int | None = None) -> int:
        return math.ceil(self.number(key, default))


def read_spec(metadata: Mapping[str, object], architecture: str) -> Spec:
    settings = _Settings(metadata, architecture)
    if settings.get("expert_count"):
        raise ModelError("This is a mixture-of-experts model; only dense models are supported.")
    width = settings.count("embedding_length")
    heads = settings.count("attention.head_count")
    head_size = settings.count("attention.key_length", width // heads)
    spec = Spec(
        architecture=architecture,
        layers=settings.count("block_count"),
        width=width,
        heads=heads,
        kv_heads=settings.count("attention.head_count_kv", heads),
        head_size=head_size,
        context=settings.count("context_length"),
        norm_epsilon=settings.number("attention.layer_norm_rms_epsilon"),
        rope_dims=settings.count("rope.dimension_count", head_size),
        rope_base=settings.number("rope.freq_base", 10_000.0),
        rope_scale=_rope_scale(settings),
    )
    _check(spec)
    return spec


def _rope_scale(settings: _Settings) -> float:
    kind = settings.get("rope.scaling.type")
    if kind not in (None, "none", "linear"):
        raise ModelError(f"RoPE scaling {kind!r:.40} is not supported; linear and Llama 3.1's are.")
    # Older files spell the factor differently, and some store 0 for "unscaled".
    for key in ("rope.scaling.factor", "rope.scale_linear"):
        if kind != "none" and settings.get(key):
            return 1 / settings.number(key)
    return 1.0


def _check(spec: Spec) -> None:
    rules = (
        (spec.layers <= MAX_LAYERS, f"{spec.layers} layers (at most {MAX_LAYERS} are)"),
        (spec.heads % spec.kv_heads == 0, f"{spec.heads} heads over {spec.kv_heads} KV heads"),
        (
            spec.head_size % 16 == 0 and spec.head_size <= 256,
            f"a head size of {spec.head_size} (multiples of 16 up to 256 are)",
        ),
        (
            spec.rope_dims % 2 == 0 and spec.rope_dims <= spec.head_size,
            f"RoPE over {spec.rope_dims} of a head's {spec.head_size} values",
        ),
    )
    for holds, fault in rules:
        if not holds:
            raise ModelError(f"The model's shape is not supported: {fault}.")
