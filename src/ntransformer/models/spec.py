"""The sizes that all families have. Each block reads the settings that only it needs."""

from dataclasses import dataclass

from ntransformer.errors import UnsupportedError
from ntransformer.models.rope import original_context
from ntransformer.models.settings import Settings

MAX_LAYERS = 1024


@dataclass(frozen=True, slots=True)
class Spec:
    architecture: str
    layers: int
    """Without those that only predict further tokens."""
    width: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    norm_epsilon: float


def read_spec(settings: Settings) -> Spec:
    width = settings.count("embedding_length")
    heads = settings.count("attention.head_count")
    blocks = settings.count("block_count")
    spec = Spec(
        architecture=settings.architecture,
        layers=blocks - settings.count("nextn_predict_layers", 0),
        width=width,
        heads=heads,
        kv_heads=settings.count("attention.head_count_kv", heads),
        head_size=settings.count("attention.key_length", width // heads),
        context=_context(settings),
        norm_epsilon=settings.number("attention.layer_norm_rms_epsilon"),
    )
    settings.require(blocks <= MAX_LAYERS, f"{blocks} layers (the limit is {MAX_LAYERS})")
    settings.require(spec.layers > 0, "only layers that predict further tokens")
    settings.require(
        spec.heads % spec.kv_heads == 0, f"{spec.heads} heads over {spec.kv_heads} KV heads"
    )
    settings.require(
        spec.head_size in range(16, 257, 16),
        f"a head size of {spec.head_size}, not a multiple of 16 up to 256",
    )
    if not 0 < spec.layers <= MAX_LAYERS:
        raise UnsupportedError(settings.lacks)
    return spec


def _context(settings: Settings) -> int:
    context = settings.count("context_length")
    if settings.text("rope.scaling.type", "") == "yarn":
        factor = settings.number("rope.scaling.factor", 1.0)
        # Qwen's instructions add YaRN to a configuration and leave its context as it was.
        return max(context, round(original_context(settings) * factor))
    return context
