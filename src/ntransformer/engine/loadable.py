"""Says from a model's header whether it loads."""

import os

from ntransformer.engine.loading import Source
from ntransformer.errors import Error
from ntransformer.sources.outlines import Outlines


def why_not(path: str | os.PathLike[str]) -> str | None:
    """None if it loads, given the memory. Nothing is converted, and no weight is read."""
    try:
        Source(path, opener=Outlines().open).check_tokenizer()
    except Error as error:
        return str(error)
    return None
