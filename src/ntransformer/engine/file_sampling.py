"""The sampling that a model's makers recommend, as its file records it."""

import logging
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from ntransformer.decoding.sampling import Sampling
from ntransformer.errors import InputError

log = logging.getLogger(__name__)

_PREFIX = "general.sampling."
_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
}


def read_file_sampling(metadata: Mapping[str, object]) -> dict[str, Any]:
    """By the names of `Sampling`. A bad value is left out, since no request could mend it."""
    settings: dict[str, Any] = {}
    for name, key in _KEYS.items():
        value: Any = metadata.get(_PREFIX + key)
        if value is None:
            continue
        if name == "top_k" and isinstance(value, Integral):
            value = max(int(value), 0)  # Some makers write -1 for off.
        elif isinstance(value, Real):
            # An F32 of 0.7 is 0.699999988, which could draw another token than a flag's 0.7.
            value = float(f"{value:.7g}")
        try:
            Sampling(**{name: value})
        except InputError as error:
            log.warning("Ignored the file's %s%s. %s", _PREFIX, key, error)
        else:
            settings[name] = value
    window = metadata.get(_PREFIX + "penalty_last_n")
    if isinstance(window, Integral) and window == 0:
        settings.pop("repeat_penalty", None)
    return settings
