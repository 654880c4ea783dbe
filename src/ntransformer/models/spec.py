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
    """Both are those of the first layer."""
    head_size: int
    context: int
    norm_epsilon: float


def read_spec(settings: Settings) -> Spec:
    width = settings.count("embedding_length")
    heads = max(1, settings.of_layer("attention.head_count", 0))
    blocks = settings.count("block_count")
    spec = Spec(
        architecture=settings.architecture,
        layers=blocks - settings.count("nextn_predict_layers", 0),
        width=width,
        heads=heads,
        kv_heads=max(1, settings.of_layer("attention.head_count_kv", 0, heads)),
        head_size=settings.count("attention.key_length", width // heads),
        context=_context(settings),
        norm_epsilon=settings.number("attention.layer_norm_rms_epsilon"),
    )
    settings.require(blocks <= MAX_LAYERS, f"{blocks} layers (the limit is {MAX_LAYERS})")
    settings.require(spec.layers > 0, "only layers that predict further tokens")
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
