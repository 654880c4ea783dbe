"""The options of `nt_engine_set_option`, which arrive as text."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from ntransformer.errors import InputError


def _switch(text: str) -> bool:
    return bool(("0", "1", "false", "true").index(text.lower()) % 2)


def _size(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


_READERS: Mapping[str, Callable[[str], object]] = MappingProxyType(
    {
        **dict.fromkeys(("device", "cpu_assist", "kv_type", "io", "spec", "draft_model"), str),
        **dict.fromkeys(("chat_template", "tokenizer_pre", "prompt_cache", "stop"), str),
        **dict.fromkeys(("ctx_size", "threads", "draft_k", "draft_nodes", "seed"), int),
        **dict.fromkeys(("skip_threshold", "early_exit", "min_p", "repeat_penalty"), float),
        **dict.fromkeys(("self_spec", "requant_q4k", "ignore_eos", "save_prompt"), _switch),
        **dict.fromkeys(("chat", "verbose"), _switch),
        **dict.fromkeys(("vram", "ram"), _size),
    }
)
NAMES = tuple(sorted(_READERS))


def read_options(given: Mapping[str, str]) -> dict[str, Any]:
    """An empty value stands for the default."""
    options = {}
    for name, text in given.items():
        if name not in _READERS:
            raise InputError(f"There is no option {name!r:.40}. Use one of: {', '.join(NAMES)}.")
        try:
            if text:
                options[name] = _READERS[name](text)
        except ValueError:
            wanted = "0 or 1" if _READERS[name] is _switch else "a number"
            raise InputError(f"The option {name} must be {wanted}, not {text!r:.40}.") from None
    return options
