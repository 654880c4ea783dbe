"""How slow work reports itself, since the library prints nothing."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with a stage, the amount done and the total.

The stages "download", "convert", "write", "verify" and "load" count bytes, "prefill" and
"calibrate" tokens, "compile" kernels and "measure" probes. A stage is over when the amount done
equals the total.
"""


def silent(stage: str, done: int, total: int) -> None:
    """The `Progress` of a caller who wants none."""
