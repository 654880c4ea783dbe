"""A model's rotary embedding, from its settings."""

import math

from ntransformer.models.settings import Settings
from ntransformer.program.ops import Rope


def read_rope(settings: Settings, head_size: int, whole_pairs: bool) -> Rope:
    """With `whole_pairs`, YaRN's ramp is widened to begin and end at a pair."""
    dims = settings.count("rope.dimension_count", head_size)
    settings.require(
        dims % 2 == 0 and dims <= head_size, f"RoPE over {dims} of a head's {head_size} values"
    )
    base = settings.number("rope.freq_base", 10_000.0)
    kind = settings.text("rope.scaling.type", "linear")
    is_known = kind in ("none", "linear", "yarn")
    settings.require(is_known, f"RoPE scaling {kind!r:.40}, not linear, YaRN or Llama 3.1's")
    # Older files spell the factor differently.
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 1.0))
    if kind == "none" or factor == 1 or not is_known:
        return Rope(dims, base)
    if kind == "linear":
        return Rope(dims, base, 1 / factor)
    settings.require(base > 1, f"YaRN with a base of {base}")
    ramp = _ramp(settings, dims, base, whole_pairs) if base > 1 else None
    return Rope(dims, base, 1 / factor, ramp=ramp, magnitude=_magnitude(settings, factor))


def original_context(settings: Settings) -> int:
    return settings.count("rope.scaling.original_context_length", settings.count("context_length"))


def _ramp(settings: Settings, dims: int, base: float, whole_pairs: bool) -> tuple[float, float]:
    original = original_context(settings)

    def pair_that_turns(times: float) -> float:
        return dims / 2 * math.log(original / (2 * math.pi * times), base)

    first = pair_that_turns(settings.number("rope.scaling.yarn_beta_fast", 32.0))
    last = pair_that_turns(settings.number("rope.scaling.yarn_beta_slow", 1.0))
    if whole_pairs:
        first, last = math.floor(first), math.ceil(last)
    first = max(first, 0.0)
    return first, max(min(last, dims - 1.0), first + 0.001)


def _magnitude(settings: Settings, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1.0))
    usual = (1 + growth) / (1 + growth * settings.number("rope.scaling.yarn_log_multiplier", 0.0))
    if _is_from_first_converter(settings):
        usual = settings.number("rope.scaling.yarn_attn_factor", usual)
    return usual * settings.number("rope.scaling.attn_factor", 1.0)


def _is_from_first_converter(settings: Settings) -> bool:
    """Release 0.1.0 stored the whole magnitude in `yarn_attn_factor`. llama.cpp's converter stores
    either that or a multiplier there, so in its files the key is ignored, as llama.cpp does."""
    betas = (f"rope.scaling.yarn_beta_{speed}" for speed in ("fast", "slow"))
    return all(map(settings.has, betas)) and not settings.has_size_label
